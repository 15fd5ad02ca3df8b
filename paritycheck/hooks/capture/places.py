"""Where in the program's code a call was made, and where a function is defined."""

import functools
import inspect
import os
import sys
from types import CodeType, FrameType
from typing import Any

# These only pass a call on.
_WRAPPERS = ("paritycheck.hooks", "torch", "peft", "accelerate", "deepspeed", "contextlib")
_HOOKS = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.lru_cache(maxsize=1024)
def _passes_on(module: str) -> bool:
    return any(f"{module}.".startswith(f"{wrapper}.") for wrapper in _WRAPPERS)


def _location(code: CodeType, line: int) -> str:
    # A file name that is not UTF-8 reaches Python as surrogates, which JSON cannot hold.
    return f"{code.co_filename.encode(errors='replace').decode()}:{line}"


def caller() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    # The wrapper of a model on trial has that model's globals.
    while frame and (_passes_on(str(frame.f_globals.get("__name__"))) or frame.f_code.co_filename.startswith(_HOOKS)):
        frame = frame.f_back
    return None if frame is None else _location(frame.f_code, frame.f_lineno)


def forward_source(module: Any) -> str | None:
    """None for torch's own layers, whose code says nothing about a program."""
    forward = vars(module).get("forward") or module.__class__.forward
    function = inspect.unwrap(getattr(forward, "__func__", forward))
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or _passes_on(str(getattr(function, "__module__", ""))):
        return None
    return _location(code, code.co_firstlineno)
