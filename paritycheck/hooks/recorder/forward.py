"""Watch a DiT's forward. Its class is wrapped as long as the capture lasts."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling

from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import active, current, fail, guarded, note
from paritycheck.hooks.model.instances import Instance
from paritycheck.hooks.model.tree import Tree
from paritycheck.hooks.recorder.admission import Admission
from paritycheck.hooks.recorder.call import Call, boundary_inputs
from paritycheck.hooks.recorder.modules import HOOK_KEY, Forward, hooks_follow, with_ops, without_wrappers
from paritycheck.hooks.tensors import steps
from paritycheck.hooks.tensors.nested import plain, qualified
from paritycheck.hooks.tensors.signature import forward_signature


@guarded
def _open(capture: Capture, model: Any, instance: Instance, args: Any, kwargs: Any, compiled: bool) -> Call | None:
    capture.follow()
    # Within a backward pass, a forward is a checkpoint's recompute.
    if torch._C._current_graph_task_id() != -1 or not capture.has_budget():
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        fail(
            "the DiT was captured in a CUDA graph, whose replays cannot be seen; turn CUDA graphs off for this run "
            "(in sglang, --enable-breakable-cuda-graph false)"
        )
        return None
    with capture.lock:
        arguments = forward_signature(type(model).forward).bind(args, kwargs)
        for engine in capture.engines:
            arguments = engine.arguments(model, arguments)
        inputs = boundary_inputs(arguments)
        if not inputs or (latent := plain(inputs[0][1])) is None or len(latent) == 0:
            note(f"A call of {qualified(type(model))} was left out: it had no floating-point tensor with rows.")
            return None
        admission = capture.windows and Admission(capture, capture.windows, instance, latent, inputs)
        if admission and not admission.has_rows():
            return None
        capture.taps.wrap_scripts()
        if not instance.open_calls:
            # An exception from a signal handler may have left some wrappers in place.
            capture.wrappers.unwrap(instance)
        if instance.tree is None or not (instance.open_calls or instance.tree.refresh()):
            instance.tree, instance.wrappers = Tree(model, capture), {}
        tree = instance.tree
        if admission and not admission.has_rows_on(tree):
            return None
        call = Call(capture, instance, tree, arguments, inputs, compiled, admission.sketches if admission else None)
        if not compiled and call.sheet.rows:
            capture.wrappers.wrap(instance, tree)
        instance.open_calls += 1
    return call


@guarded
def _close(call: Call) -> None:
    with call.capture.lock:
        call.instance.open_calls -= 1
        if not call.instance.open_calls:
            call.capture.wrappers.unwrap(call.instance)


def record(model: Any, forward: Forward, args: Any, kwargs: Any, compiled: bool = False) -> Any:
    """Run `forward`, and record it as a call of `model`."""
    capture = current()
    instance = None if capture is None or capture.opened.call else capture.instances.get(model)
    if not (capture and instance and (call := _open(capture, model, instance, args, kwargs, compiled))):
        return forward(*args, **kwargs)
    try:
        capture.opened.call = call
        # Left by a call whose own hooks raised.
        model._forward_hooks.pop(HOOK_KEY, None)
        if call.tree.root.traces_ops and not compiled:
            result = with_ops(call, "", 1, forward, args, kwargs)
        else:
            result = forward(*args, **kwargs)
    finally:
        capture.opened.call = None
        _close(call)
    call.end_of_forward()
    if compiled or not hooks_follow(model, 2):
        call.write(result)
        return result

    model._forward_hooks[HOOK_KEY] = functools.partial(_after_root_hooks, call)
    return result


def _after_root_hooks(call: Call, model: Any, args: Any, result: Any) -> None:
    model._forward_hooks.pop(HOOK_KEY, None)
    call.write(result)


@guarded
def record_tap(name: str, tensor: torch.Tensor) -> None:
    capture = current()
    if capture is None or torch._C._current_graph_task_id() != -1:
        return
    if capture.opened.call:
        capture.opened.call.tap(name, tensor)
    elif capture.windows and not capture.windows.last_call_kept:
        return
    elif capture.has_room() and (batch := len(tensor) if tensor.dim() else 1):
        capture.settle(tensor.device, capture.settings.rows)
        # Every row is kept: only a tap's order ties it to the others.
        sheet = steps.open_step(capture, batch, tensor if name == "sample" else None, 1.0)
        steps.add_tensors(sheet, {name: tensor})
        steps.write_step(sheet, "tap", {}, {}, kind="tap", grad=tensor.requires_grad)


def hide_from_copies(capture: Capture) -> None:
    """Another thread may copy or save a model while a call is open. It gets the modules as they are without capture."""
    get_state = torch.nn.Module.__getstate__

    @functools.wraps(get_state)
    def __getstate__(self: Any) -> dict[str, Any]:
        state = get_state(self)
        watched = any(each.tree and each.tree.has(self) for each in list(capture.instances.values()))
        return without_wrappers(state) if watched else state

    capture.patch(torch.nn.Module, "__getstate__", __getstate__)


def _traced() -> bool:
    if (capture := active()) and capture.opened.call is None:
        fail(
            "the DiT was compiled as part of a larger function, so its calls cannot be seen; "
            "compile the model itself, or set TORCH_COMPILE_DISABLE=1 for this run"
        )
    return True


# What torch.compiler.assume_constant_result sets, without importing the compiler: the tracer runs the function.
_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def watch_class(capture: Capture, cls: Any) -> None:
    """Wrap a DiT class's forward. Wrapping an instance's would make a deep copy run the original's weights."""
    original = cls.forward
    if getattr(original, "_paritycheck", None) is original:
        return

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            _traced()
            return original(self, *args, **kwargs)
        return record(self, functools.partial(original, self), args, kwargs)

    forward._paritycheck = forward  # type: ignore[attr-defined]
    capture.patch(cls, "forward", forward)
