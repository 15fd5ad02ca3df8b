"""`compare`, for the command line, the pytest plugin and Python callers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from paritycheck.api.request import PathLike, Request, Target, not_one_run, resolve
from paritycheck.api.runs import is_one_run, judge, own_metrics, with_metrics
from paritycheck.api.windows import judge_in_windows
from paritycheck.dump.reader import Dump, open_dump
from paritycheck.errors import InputError
from paritycheck.plain.by_name import compare_plain
from paritycheck.progress import Progress, no_progress
from paritycheck.result import DEFAULT_CLIP_RANGE, Result
from paritycheck.run.sides import Sides, split_sides
from paritycheck.standards.check import check_run, compare_standards
from paritycheck.standards.format import Standard, load_standard
from paritycheck.standards.metrics import load_stream, select, without_timings
from paritycheck.standards.observation import observe
from paritycheck.standards.waivers import apply_waivers


def compare(
    *paths: PathLike,
    metrics: PathLike | None = None,
    standard: PathLike | None = None,
    portable: bool = False,
    config: PathLike | None = None,
    metric_globs: Sequence[str] = (),
    clip_range: float = DEFAULT_CLIP_RANGE,
    accept: str | Sequence[str] = (),
    model: str | None = None,
    strict: bool = False,
    progress: Progress = no_progress,
) -> Result:
    """Do what `paritycheck compare` does, and write nothing.

    The result has the fields of the JSON report, and its `verdict` is "parity", "mismatch" or "inconclusive"; with
    `accept`, it may also be "equivalent". Input that cannot be used raises `InputError`.
    """
    request = resolve(
        *paths,
        metrics=metrics,
        standard=standard,
        portable=portable,
        config=config,
        metric_globs=metric_globs,
        clip_range=clip_range,
        accept=accept,
        model=model,
        strict=strict,
    )
    if request.subject == "standards":
        return _two_standards(request)
    if request.subject == "plain":
        return _plain_files(request, progress)
    return compare_opened(request, [open_dump(path, progress) for path in request.paths], progress)


def compare_opened(request: Request, dumps: Sequence[Dump], progress: Progress) -> Result:
    split = split_sides(dumps)
    whole = partial(_compare_whole, request, split, progress)
    if not (dumps and is_one_run(split)):
        return whole()
    return judge_in_windows(
        dumps, lambda window: judge(split_sides(window), None, request.criteria, no_progress), whole
    )


def _compare_whole(request: Request, split: Sequence[Sides], progress: Progress) -> Result:
    if request.target is None:
        return _dumps(request, split, progress)
    return _against_standard(request, request.target, split, progress)


def _two_standards(request: Request) -> Result:
    globs = request.metric_globs

    def load(path: Path) -> Standard:
        if path.suffix.lower() == ".json":
            return load_standard(path)
        stream = load_stream(path)
        return Standard(metrics=select(stream, globs, path) if globs else without_timings(stream))

    old, new = map(load, request.paths)
    result = compare_standards(request.paths, old, new, request.criteria.config.over(old), globs)
    return replace(result, strict=request.criteria.strict)


def _plain_files(request: Request, progress: Progress) -> Result:
    result = compare_plain(request.paths[0], request.paths[1], progress)
    return apply_waivers(with_metrics(result, request.metrics, request.criteria), request.criteria.config.waivers)


def _dumps(request: Request, split: Sequence[Sides], progress: Progress) -> Result:
    metrics, notes = request.metrics, []
    try:
        metrics = metrics if request.stream else own_metrics(request.paths)
    except InputError as error:
        # A stream that nobody asked for, such as one that a kill cut short, must not stand in the way of a verdict.
        notes.append(str(error))
    result = judge(split, metrics, request.criteria, progress)
    return replace(result, notes=(*result.notes, *notes))


def _against_standard(request: Request, target: Target, split: Sequence[Sides], progress: Progress) -> Result:
    if split and not is_one_run(split):
        raise not_one_run(request.paths[0])
    metrics = request.metrics if request.stream else own_metrics(request.paths)
    result = judge(split, metrics, request.criteria, progress)
    return check_run(
        observe(str(request.paths[0] if split else request.stream), split, result, metrics),
        target.standard,
        target.path,
        config=request.criteria.config,
        globs=request.metric_globs,
        portable=target.portable,
        command=target.record_command,
    )
