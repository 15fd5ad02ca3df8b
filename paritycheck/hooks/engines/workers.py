"""Leave word in the dump that this process runs an engine, whether or not its DiT is ever seen."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from paritycheck.dump.engines import ENGINES_FILE
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import current, guarded


def watch_worker(capture: Capture, engine: str, module: str, name: str, moved: Callable[[str], None]) -> None:
    """An import proves nothing, since trainers import engines too. Building the worker's class does."""

    @guarded
    def started() -> None:
        if current() is capture:
            capture.add_line(ENGINES_FILE, engine)
            capture.follow()

    @guarded
    def hook(imported: ModuleType) -> None:
        if (worker := getattr(imported, name, None)) is None:
            moved(f"{module}.{name}")
            return
        original = worker.__init__

        @functools.wraps(original)
        def __init__(*args: Any, **kwargs: Any) -> None:
            started()
            original(*args, **kwargs)

        capture.patch(worker, "__init__", __init__)

    capture.imports.when_imported(module, hook)
