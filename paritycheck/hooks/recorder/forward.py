"""Watch a DiT's forward.

The DiT's class is wrapped for good. Its modules are wrapped only while a call is open, in their instance
dictionaries: that is inside FSDP2's hooks, catches direct calls of `forward`, and is gone before a deep copy or a
checkpoint's recompute could meet it.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from paritycheck.hooks.capture.state import current, fail, guarded, note
from paritycheck.hooks.frameworks import taps
from paritycheck.hooks.model.instances import Instance, instances
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.recorder.call import Call, boundary_inputs
from paritycheck.hooks.recorder.ops import Operators
from paritycheck.hooks.tensors import steps
from paritycheck.hooks.tensors.nested import plain

Forward = Callable[..., Any]
_MODULE_FILE = torch.nn.Module._call_impl.__code__.co_filename
_HOOK_KEY = "paritycheck"
_ABSENT = object()


class _Open(threading.local):
    call: Call | None = None


opened = _Open()


def _hooks_follow(module: Any, depth: int) -> bool:
    """Forward hooks run after `forward` only when torch called it, and not when user code did."""
    return bool(module._forward_hooks) and sys._getframe(depth + 1).f_code.co_filename == _MODULE_FILE


def _watch(node: Node, tree: Tree, inner: Forward) -> Forward:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (call := opened.call) is None or call.tree is not tree:
            return inner(*args, **kwargs)
        if (entered := call.enter(node, args, kwargs)) is None:
            return inner(*args, **kwargs)
        if node.traces_ops and not node.compiled and not call.tracing_ops:
            result = _with_ops(call, node.path, entered[0], inner, args, kwargs)
        else:
            result = inner(*args, **kwargs)
        if call.reading:
            call.returned(node)
        if _HOOK_KEY in node.module._forward_hooks and _hooks_follow(node.module, 1):
            call.hooked[node] = entered
        else:
            call.leave(node, entered, result)
        return result

    forward.__wrapped__ = inner  # type: ignore[attr-defined]
    return forward


def _with_ops(call: Call, path: str, suffix: str, inner: Forward, args: Any, kwargs: Any) -> Any:
    call.tracing_ops = True
    try:
        with Operators(call.sheet, path + suffix, path):
            return inner(*args, **kwargs)
    finally:
        call.tracing_ops = False


def _after_hooks(node: Node, module: Any, args: Any, result: Any) -> None:
    if not is_compiling() and (call := opened.call) and (entered := call.hooked.pop(node, None)):
        call.leave(node, entered, result)


def _wrap_modules(instance: Instance, tree: Tree) -> None:
    for node in tree.watched:
        module, own, entry = node.module, node.module.__dict__, node.entry
        assert entry is not None
        before = own.get(entry, _ABSENT)
        inner = type(module).forward if before is _ABSENT else before
        made = instance.wrappers.get(node)
        if made is None or made[0] is not inner:
            made = instance.wrappers[node] = (inner, _watch(node, tree, getattr(module, entry)))
        own[entry] = made[1]
        instance.undo.append((own, entry, made[1], before))
        if module._forward_hooks and entry == "forward":
            hook = module._forward_hooks[_HOOK_KEY] = functools.partial(_after_hooks, node)
            instance.undo.append((module._forward_hooks, _HOOK_KEY, hook, _ABSENT))


def _unwrap_modules(instance: Instance) -> None:
    for table, key, ours, before in instance.undo:
        if table.get(key) is ours:
            if before is _ABSENT:
                del table[key]
            else:
                table[key] = before
    instance.undo.clear()


@guarded
def _open(model: Any, instance: Instance, args: Any, kwargs: Any, compiled: bool) -> Call | None:
    state = current()
    # Within a backward pass, a forward is a checkpoint's recompute.
    if state is None or torch._C._current_graph_task_id() != -1 or not state.has_room():
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        fail("the DiT was captured in a CUDA graph, whose replays cannot be seen; turn CUDA graphs off for this run")
        return None
    taps.tap_scripts()
    with state.lock:
        if instance.tree is None or not (instance.open_calls or instance.tree.refresh()):
            instance.tree, instance.wrappers = Tree(model, state.capture), {}
        tree = instance.tree
        arguments = tree.root.signature.bind(args, kwargs)
        if instance.prepared:
            arguments |= instance.prepared.get(arguments.pop("cached_prompt_kv", None), {})
        inputs = boundary_inputs(arguments)
        if not inputs or plain(inputs[0][1]) is None or len(inputs[0][1]) == 0:
            note(f"A call of {tree.root.cls} was left out: it had no floating-point tensor with rows.")
            return None
        call = Call(state, instance, tree, arguments, inputs, compiled)
        if not compiled and call.sheet.rows and not instance.undo:
            _wrap_modules(instance, tree)
        instance.open_calls += 1
    return call


@guarded
def _close(call: Call) -> None:
    with call.state.lock:
        call.instance.open_calls -= 1
        if not call.instance.open_calls:
            _unwrap_modules(call.instance)


def record(model: Any, forward: Forward, args: Any, kwargs: Any, compiled: bool = False) -> Any:
    """Run `forward`, and record it as a call of `model`."""
    instance = instances.get(model)
    call = None if instance is None or opened.call else _open(model, instance, args, kwargs, compiled)
    if call is None:
        return forward(*args, **kwargs)
    # Left by a call whose own hooks raised.
    model._forward_hooks.pop(_HOOK_KEY, None)
    opened.call = call
    try:
        if call.tree.root.traces_ops and not compiled:
            result = _with_ops(call, "", "", forward, args, kwargs)
        else:
            result = forward(*args, **kwargs)
    finally:
        opened.call = None
        _close(call)
    call.end_of_forward()
    if compiled or not _hooks_follow(model, 2):
        call.write(result)
        return result

    model._forward_hooks[_HOOK_KEY] = functools.partial(_after_root_hooks, call)
    return result


def _after_root_hooks(call: Call, model: Any, args: Any, result: Any) -> None:
    model._forward_hooks.pop(_HOOK_KEY, None)
    call.write(result)


@guarded
def record_tap(name: str, tensor: torch.Tensor) -> None:
    state = current()
    if state is None or torch._C._current_graph_task_id() != -1:
        return
    if opened.call:
        opened.call.tap(name, tensor)
    elif state.has_room() and (batch := len(tensor) if tensor.dim() else 1):
        state.settle(tensor.device, state.capture.rows)
        # Every row is kept: only a tap's order ties it to the others.
        sheet = steps.open_step(state, batch, tensor if name == "sample" else None, 1.0)
        steps.add_tensors(sheet, {name: tensor})
        steps.write_step(sheet, "tap", {}, {}, kind="tap", grad=tensor.requires_grad)


def _traced() -> bool:
    if opened.call is None:
        fail(
            "the DiT was compiled as part of a larger function, so its calls cannot be seen; "
            "compile the model itself, or set TORCH_COMPILE_DISABLE=1 for this run"
        )
    return True


# What torch.compiler.assume_constant_result sets, without importing the compiler: the tracer runs the function.
_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def watch_class(cls: Any) -> None:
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
    cls.forward = forward
