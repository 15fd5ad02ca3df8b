"""Leave word in the dump that this process runs an engine, whether or not its DiT is ever seen."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from paritycheck.dump.engines import ENGINES_FILE
from paritycheck.hooks.capture.current import current, guarded
from paritycheck.hooks.capture.patches import Patches


def watch_worker(patches: Patches, engine: str, module: str, name: str, moved: Callable[[str], None]) -> None:
    """An import proves nothing, since trainers import engines too. Building the worker's class does."""

    @guarded
    def started() -> None:
        if sink := current():
            sink.add_line(ENGINES_FILE, engine)
            patches.follow()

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

        patches.patch(worker, "__init__", __init__)

    patches.imports.when_imported(module, hook)
