"""Metric streams, and their series against a standard's, with miles_diffusion's verdicts."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TypeGuard

from paritycheck.errors import InputError
from paritycheck.result.log_probs import LogProb
from paritycheck.result.standards import Point, Series
from paritycheck.standards.format import MAX_INTEGER, Metrics, Tolerance
from paritycheck.standards.patterns import matches
from paritycheck.textfiles import parse_json, read_text

MAX_STREAM_BYTES = 64 << 20
# Timings never repeat, so they are recorded only when asked for.
TIMINGS = ("perf/*", "timing/*", "time", "*[/_]time", "*[/_]seconds")
POINTS_SHOWN = 10
_DEEPEST = 8
_DECIMAL = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)
# Above any gap that rounding in fp32 leaves.
FP32_GAP = 1e-6


def _is_number(value: object) -> TypeGuard[int | float]:
    return isinstance(value, float) or (type(value) is int and abs(value) <= MAX_INTEGER)


class Stream(Metrics):
    """A run's metrics, with the names of its fields that never hold a number."""

    labels: tuple[str, ...] = ()


def _parsed(value: object) -> object:
    return float(value) if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()) else value


def _fields(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    """A nested value's parts, under names joined by slashes."""
    if isinstance(value, dict | list) and depth < _DEEPEST:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(f"{name}/{key}", part, depth + 1)
    else:
        yield name, int(value) if isinstance(value, bool) else _parsed(value)


def load_stream(path: Path) -> Stream:
    """Every number but a line's step is a metric, also where it is nested or written as text."""
    series: dict[str, list[Point]] = {}
    # For each field that has held text or null: where, and what.
    others: dict[str, tuple[int, object]] = {}
    advice = "A stream holds one JSON object a line; check that the run finished."
    for number, text in enumerate(read_text(path, MAX_STREAM_BYTES).split("\n"), 1):
        if not text.strip():
            continue
        line = parse_json(text, f"{path}, line {number}", advice)
        if not isinstance(line, dict):
            raise InputError(f"{path}, line {number}: not a JSON object. {advice}")
        key = line.get("step_key")
        step = _parsed(line.get(key)) if isinstance(key, str) else None
        if step is not None and not (_is_number(step) and math.isfinite(step)):
            raise InputError(f"{path}, line {number}: its step, {key!r}, is not a number. Log a number there.")
        named = (item for item in line.items() if item[0] not in (key, "step_key"))
        for name, value in (field for item in named for field in _fields(*item)):
            if _is_number(value):
                series.setdefault(name, []).append((step, value))
            elif value is not None or name not in others:
                others[name] = number, value
    for name, (number, value) in others.items():
        if name in series and value is not None:
            raise InputError(
                f"{path}, line {number}: the metric {name!r} is {value!r:.40}, not a number. Log one there."
            )
    if not series:
        raise InputError(f"{path}: holds no metrics. Check that the run wrote numbers to it.")
    stream = Stream({name: tuple(points) for name, points in sorted(series.items())})
    stream.labels = tuple(sorted(others.keys() - series.keys()))
    return stream


def stream_notes(metrics: Metrics | None) -> list[str]:
    if not (isinstance(metrics, Stream) and metrics.labels):
        return []
    names = ", ".join(metrics.labels[:POINTS_SHOWN]) + ", ..." * (len(metrics.labels) > POINTS_SHOWN)
    return [f"These fields of the metric stream hold no number, and are not checked: {names}."]


def select(metrics: Metrics, globs: Sequence[str], where: object) -> Metrics:
    for glob in globs:
        if not any(matches(name, glob) for name in metrics):
            nearest = "".join(f" The nearest is {name!r}." for name in get_close_matches(glob, metrics, 1, 0))
            raise InputError(f"{where}: no metric matches {glob!r}.{nearest} Mend --metric.")
    return {name: points for name, points in metrics.items() if not globs or any(matches(name, g) for g in globs)}


def without_timings(metrics: Metrics) -> Metrics:
    return {name: points for name, points in metrics.items() if not any(matches(name, glob) for glob in TIMINGS)}


def check_series(recorded: Metrics, observed: Metrics, tolerances: Mapping[str, Tolerance]) -> tuple[Series, ...]:
    checked = []
    for name, wanted in recorded.items():
        by_glob = [tolerance for glob, tolerance in tolerances.items() if matches(name, glob)]
        # The file's keys are sorted, so their order cannot decide between globs: the tightest does.
        tolerance = tolerances.get(name) or min(by_glob, key=lambda each: (each.rtol, each.atol), default=None)
        got = observed.get(name, ())
        failures = list(_failures(name, wanted, got, tolerance))
        if len(failures) > POINTS_SHOWN:
            failures[POINTS_SHOWN:] = [f"{name}: {len(failures) - POINTS_SHOWN} more points differ"]
        rtol, atol = (tolerance.rtol, tolerance.atol) if tolerance else (None, None)
        checked.append(Series(name=name, observed=got, recorded=wanted, rtol=rtol, atol=atol, failures=tuple(failures)))
    return tuple(checked)


def _failures(name: str, wanted: Sequence[Point], got: Sequence[Point], tolerance: Tolerance | None) -> Iterator[str]:
    if not got:
        yield f"{name}: missing from the run"
    elif len(got) != len(wanted):
        yield f"{name}: its length is {len(got)}, where the standard's is {len(wanted)}"
    else:
        for index, ((step, value), (wanted_step, wanted_value)) in enumerate(zip(got, wanted, strict=True)):
            if step != wanted_step:
                yield f"{name}: point {index} is at step {step}, where the standard has step {wanted_step}"
            elif not _agree(value, wanted_value, tolerance):
                yield f"{name} at step {step}: {value!r}, where the standard has {wanted_value!r}"


def _agree(value: float, wanted: float, tolerance: Tolerance | None) -> bool:
    if value == wanted or (math.isnan(value) and math.isnan(wanted)):
        return True
    return tolerance is not None and math.isclose(value, wanted, rel_tol=tolerance.rtol, abs_tol=tolerance.atol)


def tightest_tolerance(series: Series) -> str | None:
    """What would let a series pass, where only its values are off."""
    recorded = series.recorded or ()
    if [step for step, _ in recorded] != [step for step, _ in series.observed]:
        return None
    pairs = [(a, b) for (_, a), (_, b) in zip(series.observed, recorded, strict=True) if not _agree(a, b, None)]
    if not pairs or not all(math.isfinite(a - b) for a, b in pairs):
        return None
    atol = max(abs(a - b) for a, b in pairs)
    rtol = max(abs(a - b) / max(abs(a), abs(b)) for a, b in pairs)
    return f"{series.name} would pass with rtol = {round_up(rtol):g} or atol = {round_up(atol):g}."


def round_up(value: float, digits: int = 3) -> float:
    """A short decimal that is no less than the value."""
    rounded = float(f"{value:.{digits - 1}e}")
    if rounded >= value:
        return rounded
    step = 10.0 ** (int(f"{rounded:e}".partition("e")[2]) - digits + 1)
    return float(f"{rounded + step:.{digits - 1}e}")


def gap_warnings(metrics: Metrics, measured: LogProb | None) -> list[str]:
    """Only a series' first point is sure to come before any update."""
    first = {name.rpartition("/")[2]: points[0][1] for name, points in metrics.items() if points}
    gap = first.get("log_prob_mean_abs_diff")
    model, relative = first.get("model_output_mean_abs_diff", 0.0), first.get("model_output_rel_max", 0.0)
    # Recomputing the old log-probs cannot make the two sides' outputs equal.
    outputs = [
        value
        for name, value in first.items()
        if name.startswith("model_output_") and name.endswith(("_diff", "_rel_max"))
    ]
    if gap == 0 and (not outputs or any(outputs)) and (measured is None or measured.log_prob_mean_abs_diff > FP32_GAP):
        return [
            "log_prob_mean_abs_diff starts at exactly 0. A trainer that recomputes its old log-probs logs zero by "
            "construction, which says nothing about the engine. Compare dumps of both sides."
        ]
    if gap is not None and max(model, relative / 10) > 1e-3 and gap < max(model, relative / 10) / 100:
        size = f"model_output_mean_abs_diff {model:.1e}" if model else f"model_output_rel_max {relative:.1e}"
        return [
            f"log_prob_mean_abs_diff {gap:.1e} is small beside a large model gap ({size}). "
            "The two sides' outputs differ, and the log-prob gap hides it."
        ]
    return []
