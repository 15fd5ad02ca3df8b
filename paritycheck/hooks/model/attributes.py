"""A module's plain attributes, and a quick way to notice that those of any module have changed."""

from collections.abc import Sequence
from itertools import compress
from operator import ne
from typing import Any

from paritycheck.dump.schema import Scalar
from paritycheck.hooks.tensors.nested import ancestry, scalar

# These are no settings: private attributes, and the counters that DeepSpeed keeps on modules.
_NOT_SETTINGS = ("_", "ds_", "applied_pre_backward")


def settings_of(module: Any) -> dict[str, Scalar]:
    own = vars(module)
    found = {
        name: scalar(value) for name, value in own.items() if not name.startswith(_NOT_SETTINGS) and name != "training"
    }
    dropout = own.get("p") if "_DropoutNd" in ancestry(type(module)) else own.get("dropout", own.get("dropout_p"))
    if isinstance(dropout, float) and dropout > 0:
        found["training"] = module.training
    if (processor := own.get("processor")) is not None:
        found["processor"] = type(processor).__name__
        backend = getattr(processor, "_attention_backend", None)
        found["attention_backend"] = scalar(getattr(backend, "value", backend))
    elif (backend := own.get("attn_impl")) is not None:
        found["attention_backend"] = type(backend).__name__
    if (forward := own.get("forward")) is not None:
        found["forward"] = getattr(forward, "__qualname__", type(forward).__name__)
    return {name: value for name, value in found.items() if value is not None}


class Attributes:
    """Watches instance dictionaries. They seldom change, so a look is two loops that run in C."""

    def __init__(self, tables: Sequence[dict[str, Any]]) -> None:
        self._tables = tables
        self._list_names()
        self._remember()

    def _list_names(self) -> None:
        watched = [
            (place, name)
            for place, table in enumerate(self._tables)
            for name in table
            if not name.startswith(_NOT_SETTINGS) or name == "_compiled_call_impl"
        ]
        self._places, self._names = [place for place, _ in watched], [name for _, name in watched]
        self._homes = [self._tables[place] for place in self._places]
        self._sizes = [*map(len, self._tables)]

    def _remember(self) -> None:
        values = [*map(dict.get, self._homes, self._names)]
        self._ids = [*map(id, values)]
        # An id is only unique while its object lives. Only plain data is held, so that capture frees all else.
        self._held = [value for value in values if scalar(value) is not None]

    def changed(self) -> set[int]:
        """The places of the tables that have changed since the last look."""
        ids, sizes = [*map(id, map(dict.get, self._homes, self._names))], [*map(len, self._tables)]
        if ids == self._ids and sizes == self._sizes:
            return set()
        replaced = set(compress(self._places, map(ne, ids, self._ids)))
        resized = set(compress(range(len(sizes)), map(ne, sizes, self._sizes)))
        if resized:
            self._list_names()
        self._remember()
        return replaced | resized
