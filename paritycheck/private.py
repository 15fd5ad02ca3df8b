"""What a dump or a report may say of a user's commands, settings and errors.

Dumps get shared and reports get posted. A secret can have any name and any form, so these functions keep what is known
to be harmless and withhold all else. Each changes nothing in its own result, so writer and reader both apply it.
"""

import ast
import functools
import hashlib
import os
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# A shell refuses to run a command that ends in this, so the user has to fill it in.
ARGUMENTS = "<arguments>"
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?", re.IGNORECASE)
_PYTHON_SWITCHES = re.compile(r"-([bBdEiIOPqRsSuvx]*)(.*)", re.DOTALL)
_SHELLS = ("sh", "bash", "dash", "zsh")

_WITHHELD = re.compile(r"<text [0-9a-f]{10}>")
_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^-_.:,+ ]")
_LITERAL = re.compile(r"(?<=[\"'])[^\"'\n]{1,200}(?=[\"'])")
_MOST_PARTS, _MOST_DIGITS = 7, 4
# The words in which models, schedulers and engines spell their choices, such as "gelu-approximate" or "rms_norm".
_WORDS = frozenset(
    """
    absolute across ada adapter add aiter all approximate area attention attn audio auto avg balanced batch beta bf
    bfloat bias bicubic bilinear block bool both cache cascade causal circular concat cond constant continous
    continuous conv cos cosine cps cpu cross cuda cudnn dance ddim ddpm decoder default dense disabled down downsample
    dpm dynamic eager efficient elu enabled encoder epsilon euler exact exponential fa false fast fir first fixed
    flash flat flex float flow fn fourier fp full fused gated gaussian geglu gelu glu group half head heads high
    highest identity ieee image inf int interleaved ip joint karras kernel last layer layernorm leaky learnable
    learned left linear linspace ln logit lora lossless low math max mean medium merge meta mid min mish mlp mode mps
    nan native nearest negative net new no none norm normal np npu ode off on only out per positional positive
    prediction proj projection pt pytorch qk qkv quick reflect regular relative relu replace replicate res resnet
    right rms rmsnorm rope rotary sage same sample scale scaled sd sde sdpa self shift sigmoid silu simple sincos
    single sinusoidal skip slice softmax sparse spatial spatio split standard sum swiglu swish tanh temporal text tf
    time timestep token torch triton true uint uncond uniform unipc up upsample valid vanilla varlen velocity video
    vision vp weight with xformers xl zero zeros
    """.split()  # noqa: SIM905
)


def program(command: Sequence[str]) -> tuple[str, ...]:
    """The launcher, and the file or module that it runs. `ARGUMENTS` stands for all the other words."""
    kept, rest = list(command[:1]), list(command[1:])
    name = os.path.basename(kept[0]) if kept else ""
    whole = True
    while _PYTHON.fullmatch(name) and rest and (found := _PYTHON_SWITCHES.fullmatch(rest[0])) and rest[0] != "-":
        switches, option, value = found[1], found[2][:1], found[2][1:]
        if option not in ("", "m", "c", "W", "X"):
            break
        del rest[0]
        kept += [f"-{switches}"] * bool(switches)
        if option == "c":
            return (*kept, "-c", ARGUMENTS)
        value = value or (rest.pop(0) if option and rest else "")
        if option == "m":
            return (*kept, "-m", value, *[ARGUMENTS] * bool(rest or not whole))
        whole = whole and not option
    # Only the arguments of these launchers are known well enough to tell the program's file from a value.
    if (_PYTHON.fullmatch(name) or name in _SHELLS) and rest and not rest[0].startswith(("-", "+")):
        kept.append(rest.pop(0))
    return (*kept, *[ARGUMENTS] * bool((rest or not whole) and kept[-1] != ARGUMENTS))


def shell_line(words: Sequence[str]) -> str:
    return " ".join(word if word == ARGUMENTS else shlex.quote(word) for word in words)


def stand_in(text: str) -> str:
    """Equal texts have equal stand-ins, so a difference between two sides still shows."""
    return f"<text {hashlib.blake2b(text.encode(errors='replace'), digest_size=5).hexdigest()}>"


def is_withheld(value: object) -> bool:
    """Whether this value, or a part of it, is a stand-in."""
    return _WITHHELD.search(repr(value)) is not None


def setting(value: Any) -> Any:
    """Plain data, with a stand-in for each text that is not made of the words in which choices are spelt."""
    if isinstance(value, dict):
        return {key if str(key).isidentifier() else setting(key): setting(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(setting, value)]
    if not isinstance(value, str) or _WITHHELD.fullmatch(value):
        return value
    if value.startswith("[") and value.endswith("]"):
        # A dump holds a list as its text.
        try:
            return repr(setting(ast.literal_eval(value)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return stand_in(value)
    parts = _PARTS.findall(value)
    return value if len(parts) <= _MOST_PARTS and all(map(_is_known, parts)) else stand_in(value)


def recalled(value: Any, builder: object) -> Any:
    """Plain data, with each withheld text given back that the loaded source of `builder`'s package spells out.

    A model can only branch on a text that its code holds, so these are the texts that a replay needs.
    """
    if not is_withheld(value):
        return value
    if isinstance(value, dict):
        return {recalled(key, builder): recalled(item, builder) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(recalled(item, builder) for item in value)
    package = str(getattr(builder, "__module__", "")).partition(".")[0]
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] == package and value in (found := _literals(vars(module).get("__file__"))):
            return found[value]
    return value


@functools.cache
def _literals(file: str | None) -> dict[str, str]:
    try:
        source = Path(file).read_text(encoding="utf-8", errors="replace") if file and file.endswith(".py") else ""
    except OSError:
        return {}
    return {stand_in(text): text for text in _LITERAL.findall(source)}


def recipe_setting(key: str, value: Any) -> Any:
    """A recipe hands the values of these tables on to other programs, and its model may be a URL with a password."""
    is_free = key.startswith(("engine.args.", "rollout.args.", "random_dit."))
    return setting(value) if is_free or (key in ("model", "engine.model_id") and "://" in str(value)) else value


def _is_known(part: str) -> bool:
    return (
        len(part) <= _MOST_DIGITS if part.isdecimal() else part.lower() in _WORDS or (len(part) == 1 and part.isalpha())
    )


def error_line(error: BaseException) -> str:
    """An error's kind and place. Its own text can quote any value of the program."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return f"[Errno {error.errno}] {os.strerror(error.errno)}"
    places = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(places[-1].filename)}:{places[-1].lineno}" if places else ""
    return type(error).__name__ + place
