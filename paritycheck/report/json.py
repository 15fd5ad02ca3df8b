"""The JSON report: the result tree's fields, after its version and its verdict."""

import json
from typing import Any

import msgspec
import numpy as np

from paritycheck.result import Result

FORMAT_VERSION = 1


def render(result: Result) -> str:
    report = {
        "format": FORMAT_VERSION,
        "verdict": result.verdict,
        **msgspec.to_builtins(result, enc_hook=np.generic.item),
    }
    # Strict JSON has no NaN or infinity.
    strict = json.loads(json.dumps(report), parse_constant=lambda _: None)
    return json.dumps(strict, indent=2) + "\n"


def schema() -> dict[str, Any]:
    """What docs/report.schema.json holds."""
    found = msgspec.json.schema(Result)
    report = found["$defs"]["Result"]
    report["properties"] = {"format": {"const": FORMAT_VERSION}} | report["properties"]
    for definition in found["$defs"].values():
        definition["required"] = list(definition["properties"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_as_written(found)}


def _as_written(node: Any) -> Any:
    """A report leaves no field out, so defaults mean nothing, and any float may be null."""
    if isinstance(node, list):
        return [*map(_as_written, node)]
    if not isinstance(node, dict):
        return node
    changed = {key: _as_written(value) for key, value in node.items() if key != "default"}
    return changed | {"type": ["number", "null"]} if node.get("type") == "number" else changed
