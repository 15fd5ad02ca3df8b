"""Judge one run: the part that `compare` and `record` share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from paritycheck.api.request import Criteria
from paritycheck.dump.schema import METRICS_FILE
from paritycheck.evaluate import compare_dumps
from paritycheck.explain.places import locate
from paritycheck.progress import Progress
from paritycheck.replay.accept import accept
from paritycheck.result import Result
from paritycheck.result.standards import Series
from paritycheck.run.sides import Sides
from paritycheck.standards.format import Metrics
from paritycheck.standards.metrics import gap_warnings, load_stream, stream_notes
from paritycheck.standards.waivers import apply_waivers


def is_one_run(split: Sequence[Sides]) -> bool:
    """One folder, or a folder for each side."""
    return len(split) == 1 or not split[0].present & split[1].present


def own_metrics(dumps: Sequence[Path]) -> Metrics | None:
    """The stream that a run left in its dump."""
    streams = (dump / METRICS_FILE for dump in dumps)
    return next((load_stream(path) for path in streams if path.is_file() and path.stat().st_size), None)


def judge(split: Sequence[Sides], metrics: Metrics | None, criteria: Criteria, progress: Progress) -> Result:
    """Without dumps, the result holds the metrics alone."""
    if not split:
        return with_metrics(Result(), metrics, criteria)
    comparison = compare_dumps(split, criteria.clip_range, progress)
    result = apply_waivers(with_metrics(comparison.result, metrics, criteria), criteria.config.waivers)
    kinds = criteria.config.accept
    result = accept(result, comparison.evidence, kinds, criteria.model, progress) if kinds else result
    return locate(result, comparison.evidence)


def with_metrics(result: Result, metrics: Metrics | None, criteria: Criteria) -> Result:
    series = tuple(Series(name=name, observed=points) for name, points in (metrics or {}).items())
    warnings = (*result.warnings, *gap_warnings(metrics or {}, result.log_prob))
    notes = (*result.notes, *stream_notes(metrics))
    return replace(result, metrics=series, warnings=warnings, notes=notes, strict=criteria.strict)
