"""Every change that capture makes to the program's classes and modules, and the way to take them all back."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from paritycheck.hooks.boot.imports import ImportWatcher

_ABSENT = object()


class Patches:
    def __init__(self, imports: ImportWatcher) -> None:
        self.imports = imports
        # Closing it takes the hooks away, last in first out.
        self.undo = contextlib.ExitStack()
        self.undo.callback(imports.close)
        self._followers: list[Callable[[], None]] = []

    def patch(self, owner: Any, name: str, value: object) -> Callable[[], None]:
        """Set an attribute of a class or module until the capture is closed, or until the result is called."""
        restore = functools.partial(_restore, owner, name, value, vars(owner).get(name, _ABSENT))
        self.undo.callback(restore)
        setattr(owner, name, value)
        return restore

    def hook(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Wrap a function, and later whatever the program puts in its place.

        A replacement may call what it replaced, so `wrap` must make wrappers that can run inside each other.
        """
        ours: weakref.WeakSet[Any] = weakref.WeakSet()

        def follow() -> None:
            # A replacement that is no plain function is bound in another way than its wrapper would be.
            function = inspect.getattr_static(owner, name, None)
            if inspect.isfunction(function) and function not in ours:
                ours.add(wrapper := wrap(function))
                self.patch(owner, name, wrapper)

        follow()
        self.on_follow(follow)

    def on_follow(self, follower: Callable[[], None]) -> None:
        self._followers.append(follower)

    def follow(self) -> None:
        """Wrap again the hook points that have been replaced."""
        for follower in self._followers:
            follower()


def _restore(owner: Any, name: str, ours: object, before: object) -> None:
    """A hook that something else has since wrapped stays where it is, and passes everything through."""
    if vars(owner).get(name) is not ours:
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)
