"""Compare and record: what the command line, the pytest plugin and Python callers share."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from paritycheck.dump.reader import Dump, is_dump, open_dump
from paritycheck.dump.schema import METRICS_FILE
from paritycheck.errors import InputError
from paritycheck.progress import Progress, no_progress
from paritycheck.result import DEFAULT_CLIP_RANGE, Result, Series
from paritycheck.standards.format import Config, Metrics, Standard, load_config, load_standard, save_standard
from paritycheck.standards.metrics import gap_warnings, load_stream, select, without_timings
from paritycheck.standards.waivers import apply_waivers

PathLike = str | os.PathLike[str]
_STANDARD_SUFFIXES = (".json", ".jsonl")


def compare(
    *paths: PathLike,
    metrics: PathLike | None = None,
    standard: PathLike | None = None,
    portable: bool = False,
    config: PathLike | None = None,
    metric_globs: Sequence[str] = (),
    clip_range: float = DEFAULT_CLIP_RANGE,
    progress: Progress = no_progress,
) -> Result:
    """Do what `paritycheck compare` does, and write nothing.

    The result has the fields of the JSON report, and its `verdict` is "parity", "mismatch" or "inconclusive".
    Input that cannot be used raises `InputError`.
    """
    given, stream, config_path = [*map(Path, paths)], _optional(metrics), _optional(config)
    _validate(given, stream, standard is not None, portable, clip_range)
    if given and all(path.suffix in _STANDARD_SUFFIXES and not path.is_dir() for path in given):
        if len(given) != 2 or stream or standard:
            raise InputError(f"{given[0]}: give two standards alone, or a run with --metrics JSONL --standard FILE.")
        return _compare_standards(given, config_path, metric_globs)
    dumps = [open_dump(path, progress) for path in _dumps(given)]
    if standard is None:
        if metric_globs:
            raise InputError("--metric chooses among a standard's metrics. Give one with --standard FILE.")
        series, notes = _metrics_to_show(dumps, stream)
        result = _judge(given, dumps, series, load_config(config_path, None), clip_range, progress)
        return replace(result, notes=(*result.notes, *notes))

    from paritycheck.standards.check import check_run
    from paritycheck.standards.run import observe

    if given and not (dumps and _is_one_run(dumps)):
        raise InputError(f"{given[0]}: a standard checks one run's dump, with both sides. For waivers, use --config.")
    path = Path(standard)
    command = _record_command(given, stream, path, config_path)
    if not path.exists():
        raise InputError(f"{path}: no such standard. Record it with: {command}")
    loaded = load_standard(path)
    rules = load_config(config_path, loaded)
    series = _metrics(dumps, stream)
    result = _judge(given, dumps, series, rules, clip_range, progress)
    run = observe(str(given[0] if given else stream), dumps, result, series)
    return check_run(run, loaded, path, config=rules, globs=metric_globs, portable=portable, command=command)


@dataclass(frozen=True)
class Recording:
    created: bool
    # Old against new, a line for each change.
    changes: tuple[str, ...]
    warnings: tuple[str, ...]


def record(
    dumps: Sequence[Path],
    streams: Sequence[Path],
    standard: Path,
    *,
    config: Path | None = None,
    metric_globs: Sequence[str] = (),
    allow_mismatch: bool = False,
    progress: Progress = no_progress,
) -> Recording:
    from paritycheck.standards.record import build_standard, describe_change
    from paritycheck.standards.run import observe

    old = load_standard(standard) if standard.exists() else None
    rules = load_config(config, old)
    runs, warnings = [], []
    for opened, stream in _runs(dumps, streams, progress):
        paths = [dump.path for dump in opened]
        name = str(paths[0] if paths else stream)
        series = _metrics(opened, stream)
        result = _judge(paths, opened, series, rules, DEFAULT_CLIP_RANGE, progress)
        if paths:
            warnings += _require_parity(name, paths, result, allow_mismatch)
        warnings += result.warnings
        runs.append(observe(name, opened, result, series))
    new = build_standard(runs, old, standard, rules, metric_globs)
    save_standard(standard, new)
    changes = tuple(describe_change(old, new, runs[0].machine_class))
    return Recording(old is None, changes, tuple(dict.fromkeys(warnings)))


def _optional(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _validate(paths: Sequence[Path], stream: Path | None, standard: bool, portable: bool, clip_range: float) -> None:
    if len(paths) > 2:
        raise InputError(
            f"{len(paths)} paths were given. Give one or two; dumps merge by being copied into one folder."
        )
    if not paths and not (stream and standard):
        raise InputError("Nothing to compare. Give a dump, two paths, or --metrics JSONL --standard FILE.")
    if portable and not standard:
        raise InputError("--portable judges part of a standard. Give one with --standard FILE.")
    if not 0 < clip_range < math.inf:
        raise InputError(f"--clip-range is {clip_range}. Give a number above 0, such as 1e-4.")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")


def _dumps(paths: Sequence[Path]) -> Sequence[Path]:
    """The paths if they are our dumps; none if they are plain."""
    ours = [path for path in paths if is_dump(path)]
    if len(paths) == 1 and not ours:
        raise InputError(f"{paths[0]}: holds no dump. Give a folder that `paritycheck dump` wrote, or two paths.")
    if ours and len(ours) < len(paths):
        other = next(path for path in paths if path not in ours)
        raise InputError(f"{other}: holds no dump, and {ours[0]} does. Give two dumps, or two sets of tensor files.")
    return ours


def _is_one_run(dumps: Sequence[Dump]) -> bool:
    """One folder, or a folder for each side."""
    if len(dumps) != 2:
        return len(dumps) == 1
    from paritycheck.comparator.pairing.sides import split_sides

    first, second = split_sides(dumps)
    return not first.present & second.present


def _metrics(dumps: Sequence[Dump], stream: Path | None) -> Metrics | None:
    beside = [dump.path / METRICS_FILE for dump in dumps]
    stream = stream or next((path for path in beside if path.is_file() and path.stat().st_size), None)
    return None if stream is None else load_stream(stream)


def _metrics_to_show(dumps: Sequence[Dump], stream: Path | None) -> tuple[Metrics | None, list[str]]:
    """A stream that nobody asked for, such as one that a kill cut short, must not stand in the way of a verdict."""
    try:
        return _metrics(dumps, stream), []
    except InputError as error:
        if stream is not None:
            raise
        return None, [str(error)]


def _judge(
    paths: Sequence[Path],
    dumps: Sequence[Dump],
    metrics: Metrics | None,
    config: Config,
    clip_range: float,
    progress: Progress,
) -> Result:
    if dumps:
        from paritycheck.comparator.pairing.sides import split_sides
        from paritycheck.comparator.pipeline import compare_dumps

        result = compare_dumps(split_sides(dumps), clip_range, progress)
    elif paths:
        from paritycheck.comparator.plain.by_name import compare_plain

        result = compare_plain(paths[0], paths[1], progress)
    else:
        result = Result()
    series = tuple(Series(name=name, observed=points) for name, points in (metrics or {}).items())
    warnings = (*result.warnings, *gap_warnings(metrics or {}, result.log_prob))
    result = replace(result, metrics=series, warnings=warnings)
    return apply_waivers(result, config.waivers) if paths else result


def _compare_standards(paths: Sequence[Path], config: Path | None, globs: Sequence[str]) -> Result:
    from paritycheck.standards.check import compare_standards

    def load(path: Path) -> Standard:
        if path.suffix == ".json":
            return load_standard(path)
        stream = load_stream(path)
        return Standard(metrics=select(stream, globs, path) if globs else without_timings(stream))

    old, new = map(load, paths)
    return compare_standards(paths, old, new, load_config(config, old), globs)


def _record_command(dumps: Sequence[Path], stream: Path | None, standard: Path, config: Path | None) -> str:
    options = {"--metrics": stream, "--standard": standard, "--config": config}
    words = [*dumps, *(word for flag, path in options.items() if path for word in (flag, path))]
    return shlex.join(["paritycheck", "record", *map(str, words)])


def _runs(
    paths: Sequence[Path], streams: Sequence[Path], progress: Progress
) -> Iterator[tuple[Sequence[Dump], Path | None]]:
    if not paths and not streams:
        raise InputError("Nothing to record. Give a dump, or --metrics JSONL.")
    runs: Iterable[Sequence[Dump]] = ([open_dump(path, progress)] for path in paths) if paths else [()] * len(streams)
    count = len(paths or streams)
    # Two dumps may be the sides of one run. More are opened one at a time.
    if len(paths) == 2:
        pair = [dump for (dump,) in runs]
        runs = [pair] if _is_one_run(pair) else [[dump] for dump in pair]
        count = len(runs)
    if streams and len(streams) != count:
        raise InputError(f"{count} runs and {len(streams)} streams were given. Give --metrics once for each run.")
    return ((dumps, streams[index] if streams else None) for index, dumps in enumerate(runs))


def _require_parity(name: str, paths: Sequence[Path], result: Result, allow_mismatch: bool) -> list[str]:
    command = shlex.join(["paritycheck", "compare", *map(str, paths)])
    if result.doubts or not result.tensors.compared:
        raise InputError(
            f"{name}: nothing was recorded, since the run cannot be judged in full. See why with: {command}"
        )
    if result.verdict == "parity":
        return []
    if not allow_mismatch:
        where = f" at {result.first_divergence}" if result.first_divergence else ""
        raise InputError(
            f"{name}: nothing was recorded, since the run fails parity{where}. See why with: {command}\n"
            "Then fix it, waive the difference with --config FILE, or record it as it is with --allow-mismatch."
        )
    return ["The run fails parity, so `compare` will exit 1 even where the standard is met, until waivers cover it."]
