"""Watch a DiT's modules for the length of a call.

The wrappers sit on `forward`: that is inside FSDP2's hooks, catches direct calls, and is gone before a checkpoint's
recompute could meet it. They go on the modules' classes, since engines leave their fast paths for a module that has a
`forward` of its own, a hook or another type. Only a module that has such a `forward`, or such a hook, gets another.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from paritycheck.dump.sites import repeated_site
from paritycheck.hooks.model.registry import Instance
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.recorder.call import Call, Opened
from paritycheck.hooks.recorder.ops import Operators

Forward = Callable[..., Any]
HOOK_KEY = "paritycheck"
_MODULE_FILE = torch.nn.Module._call_impl.__code__.co_filename
_ABSENT = object()


def hooks_follow(module: Any, depth: int) -> bool:
    """Forward hooks run after `forward` only when torch called it, and not when user code did."""
    return bool(module._forward_hooks) and sys._getframe(depth + 1).f_code.co_filename == _MODULE_FILE


def with_ops(call: Call, path: str, count: int, inner: Forward, args: Any, kwargs: Any) -> Any:
    call.tracing_ops = True
    try:
        with Operators(call.sheet, repeated_site(path, count), path):
            return inner(*args, **kwargs)
    finally:
        call.tracing_ops = False


def _observe(call: Call, node: Node, inner: Forward, args: Any, kwargs: Any) -> Any:
    if (entered := call.enter(node, args, kwargs)) is None:
        return inner(*args, **kwargs)
    if node.traces_ops and not node.compiled and not call.tracing_ops:
        result = with_ops(call, node.path, entered[0], inner, args, kwargs)
    else:
        result = inner(*args, **kwargs)
    if call.reading:
        call.returned(node)
    if HOOK_KEY in node.module._forward_hooks and hooks_follow(node.module, 2):
        call.hooked[node] = entered
    else:
        call.leave(node, entered, result)
    return result


def _on_class(opened: Opened, cls: type, original: Forward) -> Forward:
    @functools.wraps(original)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (call := opened.call) is None:
            return original(self, *args, **kwargs)
        # A subclass's `super().forward` comes here too, and is no second call.
        if (node := call.instance.routes.get((cls, id(self)))) is None:
            return original(self, *args, **kwargs)
        return _observe(call, node, original.__get__(self), args, kwargs)

    return forward


def _on_instance(opened: Opened, node: Node, tree: Tree, inner: Forward) -> Forward:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (call := opened.call) is None or call.tree is not tree:
            return inner(*args, **kwargs)
        return _observe(call, node, inner, args, kwargs)

    forward.__wrapped__ = inner  # type: ignore[attr-defined]
    return forward


def _after_hooks(opened: Opened, node: Node, module: Any, args: Any, result: Any) -> None:
    if not is_compiling() and (call := opened.call) and (entered := call.hooked.pop(node, None)):
        call.leave(node, entered, result)


class Wrappers:
    """Its methods are called under the capture's lock."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        # Each wrapped class's own forward, and the wrapper that is in its place.
        self._classes: dict[Any, tuple[Forward, Forward]] = {}
        self._users: set[Instance] = set()

    def wrap(self, instance: Instance, tree: Tree) -> None:
        if instance in self._users:
            return
        self._users.add(instance)
        homes: dict[type, type | None] = {}
        for node in tree.watched:
            module, cls = node.module, type(node.module)
            if node.entry not in module.__dict__ and cls not in homes:
                homes[cls] = self._wrap_class(cls, tree)
            if node.entry not in module.__dict__ and (home := homes[cls]):
                instance.routes[home, id(module)] = node
            else:
                self._wrap_instance(instance, node, tree)
            if module._forward_hooks and node.entry == "forward":
                hook = module._forward_hooks[HOOK_KEY] = functools.partial(_after_hooks, self._opened, node)
                instance.undo.append((module._forward_hooks, HOOK_KEY, hook, _ABSENT))

    def _wrap_class(self, cls: type, tree: Tree) -> type | None:
        """Wrap the forward that instances of `cls` run, and return the class that defines it."""
        home: Any = next(base for base in cls.__mro__ if "forward" in vars(base))
        original = vars(home)["forward"]
        # Compiled code checks the forwards that it has traced, and would be compiled again.
        if type(original) is not FunctionType or home in tree.traced:
            return None
        if home not in self._classes or self._classes[home][1] is not original:
            self._classes[home] = original, _on_class(self._opened, home, original)
            home.forward = self._classes[home][1]
        return home

    def _wrap_instance(self, instance: Instance, node: Node, tree: Tree) -> None:
        module, own, entry = node.module, node.module.__dict__, node.entry
        assert entry is not None
        before = own.get(entry, _ABSENT)
        inner = type(module).forward if before is _ABSENT else before
        made = instance.wrappers.get(node)
        if made is None or made[0] is not inner:
            made = instance.wrappers[node] = (inner, _on_instance(self._opened, node, tree, getattr(module, entry)))
            made[1]._paritycheck_hides = before  # type: ignore[attr-defined]
        instance.undo.append((own, entry, made[1], before))
        own[entry] = made[1]

    def unwrap(self, instance: Instance) -> None:
        for table, key, ours, before in instance.undo:
            if table.get(key) is ours:
                if before is _ABSENT:
                    del table[key]
                else:
                    table[key] = before
        instance.undo.clear()
        instance.routes.clear()
        self._users.discard(instance)
        if self._users:
            return
        for home, (original, ours) in list(self._classes.items()):
            if vars(home).get("forward") is ours:
                home.forward = original
            del self._classes[home]


def without_wrappers(state: dict[str, Any]) -> dict[str, Any]:
    """A module's state as it is without capture."""
    hidden = getattr(state.get("forward"), "_paritycheck_hides", None)
    if hidden is _ABSENT:
        del state["forward"]
    elif hidden is not None:
        state["forward"] = hidden
    if state["_forward_hooks"]:
        state["_forward_hooks"] = state["_forward_hooks"].copy()
        state["_forward_hooks"].pop(HOOK_KEY, None)
    return state
