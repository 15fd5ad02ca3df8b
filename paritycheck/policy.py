"""What the user chose to let pass, or to be strict about. A policy changes the effects of entries, and nothing else."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from paritycheck.errors import InputError
from paritycheck.result import DEFAULT_CLIP_RANGE
from paritycheck.result.acceptance import ROUNDING
from paritycheck.result.entry import Entry
from paritycheck.rules.registry import nearest_id, rules
from paritycheck.standards.format import Config, Standard, load_config

PathLike = str | os.PathLike[str]
_MODEL = re.compile(r"\w+(\.\w+)*:\w+")


class Options(TypedDict, total=False):
    """The keywords that `compare`, `record`, `watch` and the pytest fixture take. `policy_of` has the defaults."""

    config: PathLike | None
    clip_range: float
    accept: str | Sequence[str]
    model: str | None
    weights: PathLike | None
    device: str | None
    strict: bool


@dataclass(frozen=True, kw_only=True)
class Policy:
    # The waivers, the tolerances and the accepted rules of the standard, the --config file and the flags, together.
    config: Config
    clip_range: float = DEFAULT_CLIP_RANGE
    # MODULE:CLASS, for the replay behind the accepted kinds of difference.
    model: str | None = None
    # The checkpoint that the replay reads, where it is not at the recorded path, and the device that it runs on.
    weights: Path | None = None
    device: str | None = None
    # Any warning is a mismatch.
    strict: bool = False
    # Rules that an older standard accepts, and that can no longer be accepted.
    lapsed: tuple[str, ...] = ()
    # The flags that ask for it.
    flags: tuple[str, ...] = ()

    @property
    def accepted_differences(self) -> tuple[str, ...]:
        """The accepted kinds of unequal tensors. These pass only once a replay shows that they hide nothing."""
        return tuple(kind for kind in self.config.accept if kind == ROUNDING or rules()[kind].explains)

    def accept(self, entries: Iterable[Entry]) -> list[Entry]:
        """Unequal tensors are left to the replay."""

        def ruled(entry: Entry) -> Entry:
            if entry.rule not in self.config.accept or entry.scope in ("site", "tensors"):
                return entry
            if entry.effect == "warning":
                return entry.with_effect("excused")
            return entry.with_effect("accepted") if entry.effect == "fault" else entry

        return [*map(ruled, entries)]

    def tighten(self, entries: Iterable[Entry]) -> list[Entry]:
        return [e.with_effect("fault") if self.strict and e.effect == "warning" else e for e in entries]


def policy_of(
    standard: Standard | None = None,
    /,
    *,
    config: PathLike | None = None,
    clip_range: float = DEFAULT_CLIP_RANGE,
    accept: str | Sequence[str] = (),
    model: str | None = None,
    weights: PathLike | None = None,
    device: str | None = None,
    strict: bool = False,
) -> Policy:
    if not 0 < clip_range < math.inf:
        raise InputError(f"--clip-range is {clip_range}. Give a number above 0, such as 1e-4.")
    flags, file = Config(accept=_listed(accept)), load_config(None if config is None else Path(config))
    for source, kinds in (("--accept", flags.accept), (f"{config}: accept", file.accept)):
        for kind in kinds:
            if refusal := _refusal(kind):
                raise InputError(f"{source} {kind[:100]!r}: {refusal}.")
    merged = flags.over(file.over(standard))
    lapsed = tuple(filter(_refusal, merged.accept))
    kept = tuple(kind for kind in merged.accept if kind not in lapsed)
    if model is not None and not _MODEL.fullmatch(model):
        raise InputError(
            f"--model {model!r} names no class. Give MODULE:CLASS, such as diffusers:FluxTransformer2DModel."
        )
    if model is not None and not kept:
        raise InputError("--model names the model that --accept replays. Add --accept rounding, or leave it out.")
    if weights is not None and not os.path.exists(weights):
        raise InputError(f"--weights {weights}: no such file or folder. Give the checkpoint that the run loaded.")
    checkpoint = None if weights is None else Path(weights)
    rulings = Config(waivers=merged.waivers, tolerances=merged.tolerances, accept=kept)
    given = Options(
        config=config, clip_range=clip_range, accept=kept, model=model, weights=weights, device=device, strict=strict
    )
    return Policy(
        flags=flags_of(given),
        config=rulings,
        clip_range=clip_range,
        model=model,
        weights=checkpoint,
        device=device,
        strict=strict,
        lapsed=lapsed,
    )


def command_line(words: Sequence[object], options: Options) -> str:
    """A command of ours that judges by the same options."""
    return shlex.join(["paritycheck", *map(str, words), *flags_of(options)])


def flags_of(options: Options) -> tuple[str, ...]:
    flags: list[object] = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name == "accept":
            flags += [word for kind in _listed(options["accept"]) for word in (flag, kind)]
        elif value and (name, value) != ("clip_range", DEFAULT_CLIP_RANGE):
            flags += [flag] if value is True else [flag, value]
    return tuple(map(str, flags))


def _listed(accept: str | Sequence[str]) -> tuple[str, ...]:
    return (accept,) if isinstance(accept, str) else tuple(accept)


def _refusal(kind: str) -> str | None:
    if kind == ROUNDING:
        return None
    if kind in rules():
        return rules()[kind].refusal
    return f"there is no such rule. The nearest is {nearest_id(kind, ROUNDING)!r}, and `paritycheck explain` lists all"
