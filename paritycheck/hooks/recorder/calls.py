"""The observer of calls. A DiT's class is wrapped as long as the capture lasts."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling

from paritycheck.hooks.capture.current import active, current, fail, guarded, note
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.model.registry import Instance
from paritycheck.hooks.model.tree import Tree
from paritycheck.hooks.model.updates import Updates
from paritycheck.hooks.recorder.admission import Admission
from paritycheck.hooks.recorder.boundary import Boundary, boundary_of
from paritycheck.hooks.recorder.call import Call, Context, Opened
from paritycheck.hooks.recorder.modules import HOOK_KEY, Forward, Wrappers, hooks_follow, with_ops, without_wrappers
from paritycheck.hooks.recorder.trials import Trials, without_trial
from paritycheck.hooks.tensors import steps
from paritycheck.hooks.tensors.nested import qualified
from paritycheck.hooks.tensors.signature import forward_signature
from paritycheck.model.roles import stated_roles


class Calls:
    def __init__(self, context: Context, patches: Patches, updates: Updates) -> None:
        self.sink, self.models, self.taps, self.patches = context.sink, context.models, context.taps, patches
        self.opened = Opened()
        self._context, self._updates, self._wrappers = context, updates, Wrappers(self.opened)
        self.trials, self._stated = Trials(patches, record), stated_roles(self.sink.settings.roles)

    def install(self) -> None:
        _observers[self.sink] = self
        self.patches.undo.callback(_observers.pop, self.sink)
        self._hide_from_copies()

    def watch(self, model: Any) -> Instance:
        _watch_class(self.patches, type(model))
        for engine in self.models.engines:
            engine.watch_class(type(model))
        self.taps.wrap_scripts()
        return self.models.register(model)

    @guarded
    def begin_trial(self, model: Any, args: Any, kwargs: Any) -> Boundary | None:
        """Take a model for a denoiser until this call of it returns, if its arguments are a denoiser's."""
        if not self.trials.is_open(model) or torch._C._current_graph_task_id() != -1:
            return None
        with self.sink.lock:
            boundary = boundary_of(forward_signature(type(model).forward).bind(args, kwargs), self._stated)
            if not self.trials.looks_like_one(model, boundary, self.models.instances):
                return None
            self.models.register(model)
            self.models.find_optimizers()
            return boundary

    @guarded
    def end_trial(self, model: Any, boundary: Boundary, result: Any) -> bool:
        with self.sink.lock:
            if not (proven := self.trials.settle(model, boundary, result)):
                self.models.instances.pop(model, None)
            return proven

    @guarded
    def open(self, model: Any, instance: Instance, args: Any, kwargs: Any, compiled: bool) -> Call | None:
        sink, models = self.sink, self.models
        # Within a backward pass, a forward is a checkpoint's recompute.
        if torch._C._current_graph_task_id() != -1 or not sink.has_budget():
            return None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            fail(
                "the DiT was captured in a CUDA graph, whose replays cannot be seen; turn CUDA graphs off for this "
                "run (in sglang, --enable-breakable-cuda-graph false)"
            )
            return None
        with sink.lock:
            self.patches.follow()
            self._updates.called()
            arguments = forward_signature(type(model).forward).bind(args, kwargs)
            for engine in models.engines:
                arguments = engine.arguments(model, arguments)
            if instance.tree is None:
                self.trials.leave_parts(model)
            if (boundary := boundary_of(arguments, self._stated)) is None:
                note(f"A call of {qualified(type(model))} was left out: it had no floating-point tensor with rows.")
                return None
            admission = sink.windows and Admission(sink, models, sink.windows, instance, boundary)
            if admission and not admission.has_rows():
                return None
            self.taps.wrap_scripts()
            tree = self._tree_of(model, instance)
            if admission and not admission.has_rows_on(tree):
                return None
            sketches = admission.sketches if admission else None
            call = Call(self._context, instance, tree, arguments, boundary, compiled, sketches)
            if not compiled and call.sheet.rows:
                self._wrappers.wrap(instance, tree)
            instance.open_calls += 1
        return call

    def _tree_of(self, model: Any, instance: Instance) -> Tree:
        if not instance.open_calls:
            # An exception from a signal handler may have left some wrappers in place.
            self._wrappers.unwrap(instance)
        if instance.tree is None or not (instance.open_calls or instance.tree.refresh()):
            instance.tree, instance.wrappers = Tree(model, self.models.engines, self.sink.settings), {}
        return instance.tree

    @guarded
    def close(self, call: Call) -> None:
        with self.sink.lock:
            call.instance.open_calls -= 1
            if not call.instance.open_calls:
                self._wrappers.unwrap(call.instance)

    def _hide_from_copies(self) -> None:
        """Another thread may copy or save a model while a call is open. It must not get the wrappers."""
        get_state = torch.nn.Module.__getstate__

        @functools.wraps(get_state)
        def __getstate__(module: Any) -> dict[str, Any]:
            state = get_state(module)
            watched = any(each.tree and each.tree.has(module) for each in self.models.all())
            return without_wrappers(state) if watched else state

        self.patches.patch(torch.nn.Module, "__getstate__", __getstate__)


# A wrapper can outlive its capture inside the program's own wrappers. It then serves the next capture's observer.
_observers: dict[Sink | None, Calls] = {}


def active_calls() -> Calls | None:
    """This process's observer, whether or not it is still recording."""
    return _observers.get(active())


def record(model: Any, forward: Forward, args: Any, kwargs: Any, compiled: bool = False) -> Any:
    """Run `forward`, and record it as a call of `model`."""
    calls = _observers.get(current())
    if calls is None or calls.opened.call:
        return forward(*args, **kwargs)
    trial = None if model in calls.models.instances else calls.begin_trial(model, args, kwargs)
    instance = calls.models.instances.get(model)
    if not (instance and (call := calls.open(model, instance, args, kwargs, compiled))):
        result = forward(*args, **kwargs)
        if trial:
            calls.end_trial(model, trial, result)
        return result
    try:
        calls.opened.call = call
        # Left by a call whose own hooks raised.
        model._forward_hooks.pop(HOOK_KEY, None)
        if call.tree.root.traces_ops and not compiled:
            result = with_ops(call, "", 1, forward, args, kwargs)
        else:
            result = forward(*args, **kwargs)
    finally:
        calls.opened.call = None
        calls.close(call)
    if trial and not calls.end_trial(model, trial, result):
        return result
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
    calls = _observers.get(current())
    if calls is None or torch._C._current_graph_task_id() != -1:
        return
    sink = calls.sink
    if calls.opened.call:
        calls.opened.call.tap(name, tensor)
    elif sink.windows and not sink.windows.last_call_kept:
        return
    elif sink.has_room() and (batch := len(tensor) if tensor.dim() else 1):
        sink.settle(tensor.device, sink.settings.rows)
        # Every row is kept: only a tap's order ties it to the others.
        sheet = steps.open_step(sink, batch, tensor if name == "sample" else None, 1.0)
        steps.add_tensors(sheet, {name: tensor})
        steps.write_step(sheet, "tap", {}, {}, kind="tap", grad=tensor.requires_grad)


def _traced() -> bool:
    if (calls := active_calls()) and calls.opened.call is None:
        fail(
            "the DiT was compiled as part of a larger function, so its calls cannot be seen; "
            "compile the model itself, or set TORCH_COMPILE_DISABLE=1 for this run"
        )
    return True


# What torch.compiler.assume_constant_result sets, without importing the compiler: the tracer runs the function.
_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _watch_class(patches: Patches, cls: Any) -> None:
    """Wrap a DiT class's forward. Wrapping an instance's would make a deep copy run the original's weights."""
    original = without_trial(cls.forward)
    if getattr(original, "_paritycheck", None) is original:
        return

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            _traced()
            return original(self, *args, **kwargs)
        return record(self, functools.partial(original, self), args, kwargs)

    forward._paritycheck = forward  # type: ignore[attr-defined]
    patches.patch(cls, "forward", forward)
