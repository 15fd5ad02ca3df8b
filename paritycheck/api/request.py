"""Resolve the arguments of `compare` once, and refuse bad ones before any dump is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from paritycheck.dump.contents import is_dump
from paritycheck.dump.schema import METRICS_FILE
from paritycheck.errors import InputError
from paritycheck.policy import Options, PathLike, Policy, command_line, policy_of
from paritycheck.standards.check import Target
from paritycheck.standards.format import Metrics, load_standard
from paritycheck.standards.metrics import load_stream

# What the paths are. With "metrics" there are none, and a stream alone is checked.
Subject = Literal["dumps", "plain", "standards", "metrics"]

_STANDARD_SUFFIXES = (".json", ".jsonl")


@dataclass(frozen=True, kw_only=True)
class Request:
    subject: Subject
    paths: tuple[Path, ...]
    # The stream that was named. Without one, a dump's own is read.
    metrics: Metrics | None
    stream: Path | None
    target: Target | None
    policy: Policy


def resolve(
    paths: Sequence[PathLike],
    options: Options,
    *,
    metrics: PathLike | None = None,
    standard: PathLike | None = None,
    portable: bool = False,
    metric_globs: Sequence[str] = (),
) -> Request:
    given = tuple(map(Path, paths))
    stream, standard_path = (None if path is None else Path(path) for path in (metrics, standard))
    if not given and not (stream and standard_path):
        raise InputError("Nothing to compare. Give a dump, two paths, or --metrics JSONL --standard FILE.")
    if portable and not standard_path:
        raise InputError("--portable judges part of a standard. Give one with --standard FILE.")
    subject = _subject(given)
    if subject == "standards" and (len(given) != 2 or stream or standard_path):
        raise InputError(f"{given[0]}: give two standards alone, or a run with --metrics JSONL --standard FILE.")
    if metric_globs and not standard_path and subject != "standards":
        raise InputError("--metric chooses among a standard's metrics. Give one with --standard FILE.")
    target = None
    if standard_path:
        if subject == "plain":
            raise not_one_run(given[0])
        words = ["record", *given, *(("--metrics", stream) if stream else ()), "--standard", standard_path]
        command = command_line(words, options)
        if not standard_path.exists():
            raise InputError(f"{standard_path}: no such standard. Record it with: {command}")
        loaded, globs = load_standard(standard_path), tuple(metric_globs)
        target = Target(path=standard_path, standard=loaded, portable=portable, globs=globs, record_command=command)
    policy = policy_of(target.standard if target else None, **options)
    asked = subject == "plain" or (subject != "dumps" and options.get("accept"))
    if asked and policy.accepted_differences:
        raise InputError(
            "--accept replays a model, so it needs the folders that `paritycheck dump` wrote. "
            "For other files, use waivers."
        )
    loaded_stream = load_stream(stream) if stream else None
    return Request(subject=subject, paths=given, metrics=loaded_stream, stream=stream, target=target, policy=policy)


def own_metrics(dumps: Sequence[Path]) -> Metrics | None:
    """The stream that a run left in its dump."""
    streams = (dump / METRICS_FILE for dump in dumps)
    return next((load_stream(path) for path in streams if path.is_file() and path.stat().st_size), None)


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
