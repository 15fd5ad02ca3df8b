"""Record the fast paths of sglang's Wan at the sites of the modules that they stand for.

The text's keys and values are projected once for a request, and each block leaves its last residual sum to the next
block's first norm. Both are then judged in every call, against the trainer's own modules.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paritycheck.hooks.engines.protocol import Implied, Shortcut


def wan_shortcuts(modules: Mapping[str, Any]) -> dict[str, Shortcut]:
    blocks = [path for path, module in modules.items() if type(module).__name__ == "WanTransformerBlock"]
    found: dict[str, Shortcut] = {}
    for before, block in zip([None, *blocks], blocks, strict=False):
        found[block] = _deferring
        if before:
            found[f"{block}.ffn_residual_norm1"] = _chained(before, block)
    for path, module in modules.items():
        if type(module).__name__ == "WanT2VCrossAttention":
            cache = _TextCache(path)
            found |= {f"{path}.to_k": cache.projected, path: cache.used}
    return found


def _deferring(arguments: Mapping[str, Any], result: Any, entered: Container[str]) -> tuple[()] | None:
    return () if arguments.get("defer_ffn_residual") else None


def _chained(before: str, block: str) -> Shortcut:
    def fused(arguments: Mapping[str, Any], result: Any, entered: Container[str]) -> Iterator[Implied]:
        residual, update, gate, shift, scale = arguments.values()
        normed, total = result
        yield Implied(f"{before}.mlp_residual", (update, gate, residual), total)
        yield Implied(before, None, total)
        yield Implied(f"{block}.norm1", (total, shift, scale), normed)

    return fused


class _TextCache:
    def __init__(self, attention: str) -> None:
        self._attention = attention
        # The cache holds the keys after their norm, so the projection is kept on the host for as long as they live.
        self._projections = WeakIdKeyDictionary()
        self._latest: Tensor | None = None

    def projected(self, arguments: Mapping[str, Any], result: Tensor, entered: Container[str]) -> None:
        self._latest = None if self._attention in entered else result.detach().to("cpu", copy=True)

    def used(self, arguments: Mapping[str, Any], result: Any, entered: Container[str]) -> list[Implied] | None:
        if (cached := arguments.get("context_kv")) is None:
            return None
        path, context, (keys, values) = self._attention, arguments["context"], cached
        if f"{path}.to_k" in entered:
            self._projections[keys], self._latest = self._latest, None
            return None
        projection = self._projections.get(keys)
        return [
            *([] if projection is None else [Implied(f"{path}.to_k", (context,), projection)]),
            Implied(f"{path}.norm_k", (projection,), keys.flatten(2)),
            Implied(f"{path}.to_v", (context,), values.flatten(2)),
            Implied(path, None, result),
        ]
