"""`record`, for the command line, the pytest plugin and Python callers."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Unpack

from paritycheck.api.request import own_metrics
from paritycheck.dump.reader import open_dump
from paritycheck.errors import InputError
from paritycheck.evaluate import evaluate
from paritycheck.policy import Options, PathLike, policy_of
from paritycheck.progress import Progress, no_progress
from paritycheck.result import Result
from paritycheck.run.run import Run
from paritycheck.run.sides import Sides, split_sides
from paritycheck.standards.format import load_standard, save_standard
from paritycheck.standards.metrics import load_stream, stream_notes
from paritycheck.standards.observation import observe
from paritycheck.standards.record import build_standard, describe_change, require_whole_run


@dataclass(frozen=True)
class Recording:
    created: bool
    # Old against new, a line for each change.
    changes: tuple[str, ...]
    warnings: tuple[str, ...]
    # Each run's, without the standard.
    results: tuple[Result, ...]


def record(
    *paths: PathLike,
    standard: PathLike,
    metrics: PathLike | Sequence[PathLike] | None = None,
    metric_globs: Sequence[str] = (),
    allow_mismatch: bool = False,
    progress: Progress = no_progress,
    **options: Unpack[Options],
) -> Recording:
    """Do what `paritycheck record` does: write the standard that later runs must reproduce.

    `paths` are a dump for each run, or the two sides of one. `metrics` is a stream, or one for each run. The
    options are those of `compare`. Input that cannot be used raises `InputError`, and leaves the standard as it was.
    """
    dumps, target = [*map(Path, paths)], Path(standard)
    streams = [*map(Path, [metrics] if isinstance(metrics, str | os.PathLike) else metrics or ())]
    if not dumps and not streams:
        raise InputError("Nothing to record. Give a dump, or --metrics JSONL.")
    old = load_standard(target) if target.exists() else None
    policy = policy_of(old, **options)
    given = [*map(load_stream, streams)]
    observations, warnings, results = [], [], []
    for index, split in enumerate(_runs(dumps, len(streams), progress)):
        folders = [sides.dump.path for sides in split]
        name = str(folders[0] if split else streams[index])
        run = Run(split, given[index] if given else own_metrics(folders), name)
        result = evaluate(run, policy, progress=progress)
        command = shlex.join(["paritycheck", "compare", *map(str, folders), *policy.flags])
        warnings += _require_pass(name, result, command, allow_mismatch)
        require_whole_run(run, result.rows.paired, old, target)
        warnings += (*result.warnings, *stream_notes(run.metrics))
        results.append(result)
        observations.append(observe(run, result, result.verdict))
    new = build_standard(observations, old, target, policy.config, metric_globs)
    save_standard(target, new)
    changes = tuple(describe_change(old, new, observations[0].machine_class))
    return Recording(old is None, changes, tuple(dict.fromkeys(warnings)), tuple(results))


def _runs(paths: Sequence[Path], streams: int, progress: Progress) -> Iterable[Sequence[Sides]]:
    if not paths:
        return [()] * streams
    # Two dumps may be the sides of one run. More are opened one at a time.
    if len(paths) == 2:
        split = split_sides([open_dump(path, progress) for path in paths])
        runs = [split] if Run(split).is_one_run else [split_sides([sides.dump]) for sides in split]
        _require_a_stream_each(len(runs), streams)
        return runs
    _require_a_stream_each(len(paths), streams)
    return (split_sides([open_dump(path, progress)]) for path in paths)


def _require_a_stream_each(runs: int, streams: int) -> None:
    if streams and streams != runs:
        raise InputError(f"{runs} runs and {streams} streams were given. Give --metrics once for each run.")


def _require_pass(name: str, result: Result, command: str, allow_mismatch: bool) -> list[str]:
    if result.strict and result.warnings:
        listed = "".join(f"\n  {warning}" for warning in result.warnings)
        raise InputError(f"{name}: nothing was recorded, since --strict allows no warning. Mend these:{listed}")
    if result.doubts:
        raise InputError(
            f"{name}: nothing was recorded, since the run cannot be judged in full. See why with: {command}"
        )
    if result.verdict != "mismatch":
        return []
    if not allow_mismatch:
        where = f" at {result.first_divergence}" if result.first_divergence else ""
        raise InputError(
            f"{name}: nothing was recorded, since the run fails parity{where}. See why with: {command}\n"
            "Then fix it, let rounding pass with --accept rounding, waive the difference with --config FILE, "
            "or record it as it is with --allow-mismatch."
        )
    return ["The run fails parity, so `compare` will exit 1 even where the standard is met, until waivers cover it."]
