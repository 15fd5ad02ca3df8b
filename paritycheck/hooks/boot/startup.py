"""Wait for torch to be imported. Every Python process of a captured run executes this file, so it imports nothing."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "PARITYCHECK_CAPTURE"
# flow_grpo's and miles_diffusion's step functions.
KNOWN_TAPS = (
    "flow_grpo.diffusers_patch.sd3_sde_with_logprob:sde_step_with_logprob",
    "flow_grpo.diffusers_patch.wan_pipeline_with_logprob:sde_step_with_logprob",
    "miles.utils.sde_log_prob:sde_step_with_logprob",
)
_KNOWN_MODULES = {tap.partition(":")[0] for tap in KNOWN_TAPS}


class _Loader:
    """Runs a module with its own loader, then the callbacks."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _FINDER.callbacks.get(self._spec.name, ()):
            callback(module)


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
        self.capture = ""
        self.searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # A tapped module may be the one that first imports torch, so it is watched before the capture is read.
        watched = name in self.callbacks or name in _KNOWN_MODULES or f'"{name}:' in self.capture
        if not watched or name in self.searching:
            return None
        self.searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


def when_imported(name: str, callback: "Callable[[ModuleType], None]") -> None:
    """Call back when the module has run, and at once if it already has."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.callbacks.setdefault(name, []).append(callback)
    module = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        callback(module)


def install() -> None:
    """Capture this process if the environment asks for it. Calling it again does nothing."""
    if os.environ.get(VARIABLE) and not _FINDER.capture:
        _FINDER.capture = os.environ[VARIABLE]
        when_imported("torch", _start)


def _start(torch: "ModuleType") -> None:
    try:
        from paritycheck.hooks.boot.settings import decode
        from paritycheck.hooks.install import start

        start(decode(_FINDER.capture), discover=True)
    except Exception as error:
        abandon(f"{type(error).__name__}: {error}", _FINDER.capture)


def abandon(reason: str, capture: str) -> None:
    """Mark the whole dump incomplete, for a process that has no folder of its own to say so in."""
    import contextlib
    import json
    from pathlib import Path

    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        root = Path(json.loads(capture)["out"])
        for marker in root.glob("run-*.ok"):
            marker.rename(marker.with_suffix(".incomplete"))
        (root / f"run-{os.getpid()}.incomplete").write_text(reason + "\n", encoding="utf-8")
    warn(f"process {os.getpid()} runs without capture ({reason})")


def warn(text: str) -> None:
    import contextlib

    # stderr may be closed, or be a file on the disk that has just filled.
    with contextlib.suppress(OSError):
        os.write(2, f"paritycheck: {text}\n".encode(errors="replace"))
