"""Wait for torch to be imported. Every Python process of a captured run executes this file, so it imports little."""

import os

from paritycheck.hooks.boot.imports import ImportWatcher
from paritycheck.hooks.boot.variable import VARIABLE, abandon
from paritycheck.hooks.frameworks.table import TABLE

_KNOWN_MODULES = frozenset(step["function"].partition(":")[0] for entry in TABLE for step in entry.get("steps", ()))


class _Startup:
    def __init__(self) -> None:
        self._settings = ""
        self._imports = ImportWatcher(self._is_tapped)

    def install(self) -> None:
        """Capture this process if the environment asks for it. Calling it again does nothing."""
        if os.environ.get(VARIABLE) and not self._settings:
            self._settings = os.environ[VARIABLE]
            self._imports.when_imported("torch", self._start)

    def _is_tapped(self, module: str) -> bool:
        """A tapped module may be the one that first imports torch, so it is watched before the settings are read."""
        return module in _KNOWN_MODULES or f'"{module}:' in self._settings

    def _start(self, torch: object) -> None:
        try:
            from paritycheck.hooks.boot.settings import decode
            from paritycheck.hooks.install import start

            start(decode(self._settings), discover=True, imports=self._imports)
        except Exception as error:
            from paritycheck.hooks.boot.interrupts import raise_if_from_handler
            from paritycheck.private import error_line

            raise_if_from_handler(error)
            abandon(error_line(error), self._settings)


install = _Startup().install
