"""Resolve the arguments of `compare` once, and refuse bad ones before any dump is read."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from paritycheck.dump.contents import is_dump
from paritycheck.errors import InputError
from paritycheck.replay.kinds import checked_kinds
from paritycheck.result import DEFAULT_CLIP_RANGE
from paritycheck.standards.format import Config, Metrics, Standard, load_config, load_standard
from paritycheck.standards.metrics import load_stream

PathLike = str | os.PathLike[str]
# What the paths are. With "metrics" there are none, and a stream alone is checked.
Subject = Literal["dumps", "plain", "standards", "metrics"]

_STANDARD_SUFFIXES = (".json", ".jsonl")
_MODEL = re.compile(r"\w+(\.\w+)*:\w+")


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """What one run is judged by, in `compare` and in `record`."""

    config: Config
    clip_range: float = DEFAULT_CLIP_RANGE
    # MODULE:CLASS, for the replay behind the accepted kinds of difference.
    model: str | None = None
    # Any warning is a mismatch.
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class Target:
    """The standard that a run must meet."""

    path: Path
    standard: Standard
    portable: bool
    record_command: str


@dataclass(frozen=True, kw_only=True)
class Request:
    subject: Subject
    paths: tuple[Path, ...]
    # The stream that was named. Without one, a dump's own is read.
    metrics: Metrics | None
    stream: Path | None
    metric_globs: tuple[str, ...]
    target: Target | None
    criteria: Criteria


def resolve(
    *paths: PathLike,
    metrics: PathLike | None,
    standard: PathLike | None,
    portable: bool,
    config: PathLike | None,
    metric_globs: Sequence[str],
    clip_range: float,
    accept: str | Sequence[str] = (),
    model: str | None = None,
    strict: bool = False,
) -> Request:
    given = tuple(map(Path, paths))
    stream, standard_path, config_path = map(optional_path, (metrics, standard, config))
    if not given and not (stream and standard_path):
        raise InputError("Nothing to compare. Give a dump, two paths, or --metrics JSONL --standard FILE.")
    if portable and not standard_path:
        raise InputError("--portable judges part of a standard. Give one with --standard FILE.")
    if not 0 < clip_range < math.inf:
        raise InputError(f"--clip-range is {clip_range}. Give a number above 0, such as 1e-4.")
    subject = _subject(given)
    if subject == "standards" and (len(given) != 2 or stream or standard_path):
        raise InputError(f"{given[0]}: give two standards alone, or a run with --metrics JSONL --standard FILE.")
    if metric_globs and not standard_path and subject != "standards":
        raise InputError("--metric chooses among a standard's metrics. Give one with --standard FILE.")
    target = None
    if standard_path:
        if subject == "plain":
            raise not_one_run(given[0])
        command = _record_command(given, stream, standard_path, config_path, _listed(accept), model)
        if not standard_path.exists():
            raise InputError(f"{standard_path}: no such standard. Record it with: {command}")
        loaded = load_standard(standard_path)
        target = Target(path=standard_path, standard=loaded, portable=portable, record_command=command)
    criteria = criteria_of(config_path, target.standard if target else None, accept, model)
    if subject != "dumps" and (accept or (subject == "plain" and criteria.config.accept)):
        raise InputError(
            "--accept replays a model, so it needs the folders that `paritycheck dump` wrote. "
            "For other files, use waivers."
        )
    return Request(
        subject=subject,
        paths=given,
        metrics=load_stream(stream) if stream else None,
        stream=stream,
        metric_globs=tuple(metric_globs),
        target=target,
        criteria=replace(criteria, clip_range=clip_range, strict=strict),
    )


def criteria_of(
    config: Path | None, standard: Standard | None, accept: str | Sequence[str], model: str | None
) -> Criteria:
    """The standard's rules, the file's and the flags', together."""
    flags = Config(accept=checked_kinds(_listed(accept), "--accept"))
    rules = flags.over(load_config(config).over(standard))
    checked_kinds(rules.accept, f"{config or 'The standard'}: accept")
    if model is not None and not _MODEL.fullmatch(model):
        raise InputError(
            f"--model {model!r} names no class. Give MODULE:CLASS, such as diffusers:FluxTransformer2DModel."
        )
    if model is not None and not rules.accept:
        raise InputError("--model names the model that --accept replays. Add --accept rounding, or leave it out.")
    return Criteria(config=rules, model=model)


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def not_one_run(path: Path) -> InputError:
    return InputError(f"{path}: a standard checks one run's dump, with both sides. For waivers, use --config.")


def _subject(paths: Sequence[Path]) -> Subject:
    if not paths:
        return "metrics"
    if len(paths) > 2:
        raise InputError(
            f"{len(paths)} paths were given. Give one or two; dumps merge by being copied into one folder."
        )
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
    if all(path.suffix.lower() in _STANDARD_SUFFIXES and not path.is_dir() for path in paths):
        return "standards"
    ours = [path for path in paths if is_dump(path)]
    if len(paths) == 1 and not ours:
        raise InputError(f"{paths[0]}: holds no dump. Give a folder that `paritycheck dump` wrote, or two paths.")
    if ours and len(ours) < len(paths):
        other = next(path for path in paths if path not in ours)
        raise InputError(f"{other}: holds no dump, and {ours[0]} does. Give two dumps, or two sets of tensor files.")
    return "dumps" if ours else "plain"


def _listed(accept: str | Sequence[str]) -> Sequence[str]:
    return [accept] if isinstance(accept, str) else accept


def _record_command(
    dumps: Sequence[Path],
    stream: Path | None,
    standard: Path,
    config: Path | None,
    accept: Sequence[str],
    model: str | None,
) -> str:
    options = [
        ("--metrics", stream),
        ("--standard", standard),
        ("--config", config),
        *(("--accept", kind) for kind in accept),
        ("--model", model),
    ]
    words = [*dumps, *(word for flag, value in options if value for word in (flag, value))]
    return shlex.join(["paritycheck", "record", *map(str, words)])
