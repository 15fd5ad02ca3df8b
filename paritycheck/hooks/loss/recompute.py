"""Compare what a checkpoint recomputes in the backward pass with what it computed in the forward.

torch compares only shapes and dtypes. Here a few elements of the activations of some checkpoints are compared too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from paritycheck.dump.loss import Recomputed
from paritycheck.hooks.capture.current import guards_loss
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.loss.elements import Gathered
from paritycheck.hooks.tensors.memory import has_memory, unobserved
from paritycheck.hooks.tensors.nested import dtype_name, named_tensors, plain

# After an update the first few checkpoints are watched, and then one in so many. A prime meets every block in turn.
_FIRST, _STRIDE = 4, 13
_ELEMENTS = 64
# A change spreads to all that follows it in a block. So after the first few, one activation in eight will do.
_EVERY = 8


def _few(tensor: Tensor) -> Tensor | None:
    local = plain(tensor)
    if local is None or not (local.is_floating_point() and local.itemsize > 1 and local.numel() and has_memory(local)):
        return None
    with unobserved():
        local, stride = local.detach(), local.numel() // _ELEMENTS | 1
        end = min(local.numel(), stride * _ELEMENTS)
        if local.is_contiguous():
            return local.view(-1)[:end:stride].clone()
        return local.take(torch.arange(0, end, stride, device=local.device))


class Recomputes:
    def __init__(self, is_recording: Callable[[], bool]) -> None:
        self._is_recording = is_recording
        self._seen = 0
        self._blocks = 0
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def install(self, patches: Patches) -> None:
        module: Any = torch.utils.checkpoint
        make, check = module._CheckpointFrame.__init__, module._CheckpointFrame.check_recomputed_tensors_match
        forward = module.CheckpointFunction.forward

        @functools.wraps(make)
        def made(frame: Any, *args: Any, **kwargs: Any) -> None:
            make(frame, *args, **kwargs)
            if frame.metadata_fn is not None and self._takes_one():
                frame.metadata_fn = _Saving(frame.metadata_fn)

        @functools.wraps(check)
        def checked(frame: Any, graph: Any) -> None:
            if isinstance(saving := frame.metadata_fn, _Saving):
                frame.metadata_fn = saving.describe
                self._compare_saved(frame, graph, saving.first)
            check(frame, graph)

        @functools.wraps(forward)
        def reentrant(context: Any, function: Any, *args: Any) -> Any:
            outputs = forward(context, function, *args)
            if any(context.needs_input_grad) and self._takes_one():
                context.run_function = functools.partial(self._run_again, function, _outputs(outputs))
            return outputs

        patches.patch(module._CheckpointFrame, "__init__", made)
        patches.patch(module._CheckpointFrame, "check_recomputed_tensors_match", checked)
        patches.patch(module.CheckpointFunction, "forward", staticmethod(reentrant))

    def _takes_one(self) -> bool:
        if torch.compiler.is_compiling() or not guards_loss(self._is_recording)():
            return False
        self._seen += 1
        return self._seen <= _FIRST or self._seen % _STRIDE == 0

    @guards_loss
    def _compare_saved(self, frame: Any, graph: Any, first: list[Tensor | None]) -> None:
        again = frame.recomputed[graph]
        if frame.ignore_saved_mismatch or frame.recomp_counter[graph] != len(first):
            return
        holders = ((kept, holder()) for kept, holder in zip(first, frame.weak_holders, strict=False))
        handles = [(kept, holder.handles.get(graph)) for kept, holder in holders if kept is not None and holder]
        self._add([(kept, _few(again[handle])) for kept, handle in handles if handle is not None and handle in again])

    def _run_again(self, function: Any, first: list[Tensor | None] | None, *args: Any) -> Any:
        outputs = function(*args)
        self._add(list(zip(first or (), _outputs(outputs) or (), strict=False)))
        return outputs

    def _add(self, pairs: list[tuple[Tensor | None, Tensor | None]]) -> None:
        self._blocks += 1
        self._pairs += [(a, b) for a, b in pairs if a is not None and b is not None and a.shape == b.shape]

    def restart(self) -> None:
        self._seen = 0

    def forget(self) -> None:
        self._blocks, self._pairs = 0, []

    def record(self) -> Recomputed | None:
        """What was compared since `forget`."""
        if not self._pairs:
            return None
        values = Gathered([tensor for pair in self._pairs for tensor in pair]).arrays()
        distances = [_distance(*both) for both in zip(values[::2], values[1::2], strict=True)]
        dtype = max((first.dtype for first, _ in self._pairs), key=lambda dtype: torch.finfo(dtype).eps)
        return Recomputed(blocks=self._blocks, distance=max(distances), dtype=dtype_name(dtype))


def _distance(first: Any, again: Any) -> float:
    """Relative to the larger. Masks hold infinities, which are left out."""
    finite = (abs(first) < 1e30) & (abs(again) < 1e30)
    first, again = first[finite], again[finite]
    size = max(first @ first, again @ again)
    return float(((first - again) @ (first - again) / size) ** 0.5) if size else 0.0


@guards_loss
def _outputs(outputs: Any) -> list[Tensor | None]:
    return [_few(tensor) for _, tensor in named_tensors("", outputs)]


class _Saving:
    """Stands in for the function with which a checkpoint describes each tensor that its forward would have saved."""

    def __init__(self, describe: Callable[[Tensor], Any]) -> None:
        self.describe = describe
        self.first: list[Tensor | None] = []
        self._count = 0

    def __call__(self, tensor: Tensor) -> Any:
        self.first.append(self._elements(tensor))
        return self.describe(tensor)

    @guards_loss
    def _elements(self, tensor: Tensor) -> Tensor | None:
        # Weights may be freed by sharding, and tensors without a graph may be scratch space.
        if (tensor if tensor._base is None else tensor._base).grad_fn is None:
            return None
        self._count += 1
        return _few(tensor) if self._count <= _FIRST or self._count % _EVERY == 0 else None
