"""`compare`, for the command line, the pytest plugin and Python callers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from paritycheck.api.request import Request, not_one_run, own_metrics, resolve
from paritycheck.dump.reader import open_dump
from paritycheck.errors import InputError
from paritycheck.evaluate import evaluate, evaluate_files, evaluate_standards
from paritycheck.policy import Options, PathLike, policy_of
from paritycheck.progress import Progress, no_progress
from paritycheck.result import Result
from paritycheck.run.run import Run
from paritycheck.run.sides import split_sides
from paritycheck.standards.format import Standard, load_standard
from paritycheck.standards.metrics import load_stream, select, without_timings


def compare(
    *paths: PathLike,
    metrics: PathLike | None = None,
    standard: PathLike | None = None,
    portable: bool = False,
    metric_globs: Sequence[str] = (),
    progress: Progress = no_progress,
    **options: Unpack[Options],
) -> Result:
    """Do what `paritycheck compare` does, and write nothing. The options are its flags, such as `accept` and `strict`.

    The result has the fields of the JSON report, and its `verdict` is "parity", "mismatch" or "inconclusive"; with
    `accept`, it may also be "equivalent". Input that cannot be used raises `InputError`.
    """
    request = resolve(paths, options, metrics=metrics, standard=standard, portable=portable, metric_globs=metric_globs)
    if request.subject == "standards":
        old, new = (_as_standard(path, metric_globs) for path in request.paths)
        return evaluate_standards(request.paths, old, new, policy_of(old, **options), metric_globs)
    if request.subject == "plain":
        return evaluate_files(request.paths[0], request.paths[1], request.metrics, request.policy, progress)
    return evaluate(_open(request, progress), request.policy, request.target, progress)


def _as_standard(path: Path, globs: Sequence[str]) -> Standard:
    if path.suffix.lower() == ".json":
        return load_standard(path)
    stream = load_stream(path)
    return Standard(metrics=select(stream, globs, path) if globs else without_timings(stream))


def _open(request: Request, progress: Progress) -> Run:
    split = split_sides([open_dump(path, progress) for path in request.paths])
    run = Run(split, request.metrics, str(request.paths[0] if split else request.stream))
    if request.target and not run.is_one_run:
        raise not_one_run(request.paths[0])
    try:
        return run if request.stream else replace(run, metrics=own_metrics(request.paths))
    except InputError as error:
        if request.target:
            raise
        # A stream that nobody asked for, such as one that a kill cut short, must not stand in the way of a verdict.
        return replace(run, notes=(str(error),))
