"""Where a run came from, and the hardware and library class that it belongs to."""

import os
import platform
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from paritycheck.dump.opened import Event
from paritycheck.dump.schema import RECIPE_FILE, Side
from paritycheck.standards.format import Provenance, redacted
from paritycheck.textfiles import read_toml

RECIPE_PREFIX = "recipe."
# Those whose kernels decide the bits. The others are provenance alone, so a change to them must meet the standard.
CLASS_LIBRARIES = ("torch", "cuda", "cudnn", "triton", "sglang", "vllm_omni", "diffusers", "peft", "transformers")


def commit() -> str:
    """That of the working folder's repository."""
    with suppress(OSError, subprocess.SubprocessError):
        found = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10, check=True)
        return found.stdout.strip()
    return os.environ.get("GITHUB_SHA", "local")


def _joined(values: Iterable[object]) -> str:
    return " + ".join(sorted({*map(str, values)}))


def machine_class(calls: Mapping[Side, Sequence[Event]]) -> str:
    processes = [folder.process for folder in {call.folder for events in calls.values() for call in events}]
    parts = [_joined(process.device or "unknown device" for process in processes)]
    for library in CLASS_LIBRARIES:
        if versions := _joined(process.libraries[library] for process in processes if library in process.libraries):
            parts.append(f"{library} {versions}")
    return ", ".join(parts)


def of_dump(paths: Sequence[Path], calls: Mapping[Side, Sequence[Event]]) -> Provenance:
    facts: dict[str, dict[str, set[object]]] = {}
    for side, events in calls.items():
        for folder, table in {(call.folder, call.table) for call in events}:
            process = folder.process
            found = {"device": process.device, "ranks": process.world_size, **process.libraries, **table.layout.flags}
            for key, value in found.items():
                facts.setdefault(key, {}).setdefault(side, set()).add(value)
    provenance = {"commit": commit()}
    for key, by_side in facts.items():
        texts = {side: _joined(values) for side, values in sorted(by_side.items())}
        shared = len(texts) == len(calls) and len({*texts.values()}) == 1
        provenance[key] = _joined(texts.values()) if shared else ", ".join(map(" ".join, texts.items()))
    for path in paths:
        if (path / RECIPE_FILE).is_file():
            settings = {key: value for key, value in read_toml(path / RECIPE_FILE).items() if key != "format"}
            provenance |= redacted(dict(_flatten(RECIPE_PREFIX, settings)))
    return provenance


def _flatten(prefix: str, table: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _flatten(f"{prefix}{key}.", value)
        else:
            yield prefix + key, str(value)


def of_this_machine() -> Provenance:
    """A stream says nothing of its origin, so this describes the machine that reads it."""
    provenance = {"commit": commit(), "machine": platform.machine(), "python": platform.python_version()}
    for library in CLASS_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            provenance[library] = metadata.version(library)
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        provenance["device"] = _joined(found.stdout.splitlines())
    flags = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "MKL_CBWR", "OMP_NUM_THREADS")
    return provenance | {flag: os.environ.get(flag, "unset") for flag in flags}


def changes(recorded: Provenance, now: Provenance) -> tuple[str, ...]:
    """The recipe first, since it is the likeliest reason. Facts that either lacks are unknown, not changed."""
    keys = sorted(recorded.keys() & now.keys(), key=lambda key: (not key.startswith(RECIPE_PREFIX), key))
    return tuple(f"{key}: {recorded[key]} -> {now[key]}" for key in keys if recorded[key] != now[key])
