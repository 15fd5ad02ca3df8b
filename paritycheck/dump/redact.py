"""Take a user's own text out of what describes a process or a call. Both the writer and the reader do so."""

import json
import re

from msgspec.structs import replace

from paritycheck import private
from paritycheck.dump.schema import Layout, Process, Scalar

# Capture fills these settings with the name of a class or a function.
_CODE_NAMES = ("processor", "attention_backend", "forward")
_NAME = re.compile(r"[\w.]+")


def redacted_process(process: Process) -> Process:
    # A job's name is made from environment variables, and is only ever compared with another.
    job = process.job if private.is_withheld(process.job) or not process.job else private.stand_in(process.job)
    return replace(process, command=private.program(process.command), job=job)


def redacted_layout(layout: Layout) -> Layout:
    modules = tuple(
        replace(module, settings=_settings(module.settings))
        if any(isinstance(value, str) for value in module.settings.values())
        else module
        for module in layout.modules
    )
    return replace(layout, modules=modules, arguments=_settings(layout.arguments), config=_config(layout.config))


def redacted_command(words: list[str]) -> list[str]:
    """The options of `paritycheck dump`, then `--` and the program."""
    cut = words.index("--") + 1 if "--" in words else 0
    return [*words[:cut], *private.program(words[cut:])]


def _settings(settings: dict[str, Scalar]) -> dict[str, Scalar]:
    found = {}
    for name, value in settings.items():
        # A name ends in a dictionary's key where a call was given one, and a key can be any text.
        key = name if _NAME.fullmatch(name) else private.setting(name)
        found[key] = value if name in _CODE_NAMES and _names_code(value) else private.setting(value)
    return found


def _names_code(value: Scalar) -> bool:
    return all(part.isidentifier() or part in ("<locals>", "<lambda>") for part in str(value).split("."))


def _config(text: str) -> str:
    try:
        return text and json.dumps(private.setting(json.loads(text)))
    except (ValueError, RecursionError):
        return ""
