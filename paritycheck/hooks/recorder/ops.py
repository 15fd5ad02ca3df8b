"""Record the operators inside one module, as they run after autocast."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paritycheck.dump.sites import operator_site
from paritycheck.hooks.capture.current import guarded
from paritycheck.hooks.tensors.nested import dtype_name
from paritycheck.hooks.tensors.sheet import Sheet

# These compute nothing, or return memory that has not been written yet.
_SILENT = ("detach", "alias", "empty", "new_empty", "resize", "set_", "lift_fresh", "record_stream")


class Operators(TorchDispatchMode):
    def __init__(self, sheet: Sheet, site: str, module: str) -> None:
        super().__init__()
        self._sheet, self._site, self._module = sheet, site, module
        self._count = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self._record(func, (args, kwargs), result)
        return result

    @guarded
    def _record(self, func: Any, arguments: object, result: object) -> None:
        name = func.overloadpacket.__name__
        # A collective's result may not have arrived.
        if name.startswith(_SILENT) or "c10d" in func.namespace or func.namespace == "fsdp":
            return
        dtypes = tuple(dtype_name(leaf.dtype) for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        keep = self._sheet.sink.settings.values == "all"
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._sheet.add(operator_site(self._site, self._count, name), "op", self._module, tensor, keep, dtypes)
                self._count += 1
