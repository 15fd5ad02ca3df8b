"""What reports say of a long run's windows: a line for each, when a fault began, and a table."""

from collections import Counter

from paritycheck.report.text import printable
from paritycheck.result import Result
from paritycheck.result.windows import WindowVerdict


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _cause(window: WindowVerdict) -> str:
    return "more than rounding" if window.cause == "unknown" else window.cause or ""


def _why(window: WindowVerdict) -> str:
    return f"{_cause(window)} at {window.site}" if window.cause else window.reason or ""


def window_line(window: WindowVerdict) -> str:
    parts = [f"{window.bit_exact} of {window.compared} tensors bit-exact"] * bool(window.compared)
    if window.ratio_abs_minus_1 is not None:
        parts.append(f"|ratio - 1| {window.ratio_abs_minus_1:.1e}, {_figure(window.clipfrac, '.0%')} clipped")
    return printable(f"{window.outcome.upper()}  {window.name}: {'; '.join(filter(None, (*parts, _why(window))))}")


def onset_lines(result: Result) -> list[str]:
    """What the verdict must not be read without."""
    if len(result.windows) == 1 and result.onset is None:
        return [f"This is {result.windows[0].name} alone."]
    if not result.windows:
        return []
    if result.onset is None:
        counts = Counter(window.outcome for window in result.windows)
        return [f"Windows: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}."]
    names, onset = {window.number: window.name for window in result.windows}, result.onset
    if onset.last_good is None:
        return [f"The fault was there from the first window that was judged, {names[onset.first_bad]}."]
    return [
        f"The fault began after {names[onset.last_good]}, the last good one; the first bad one is "
        f"{names[onset.first_bad]}. Between them: {'; '.join(onset.between)}."
    ]


def window_table(result: Result, limit: int) -> list[tuple[str, ...]]:
    """The windows around the onset, or else the last ones."""
    windows = result.windows
    if len(windows) < 2:
        return []
    numbers = [window.number for window in windows]
    end = numbers.index(result.onset.first_bad) + limit // 2 if result.onset else len(windows)
    end = min(max(end, limit), len(windows))
    rows = [
        (
            window.name,
            window.outcome + " (dropped)" * window.dropped,
            str(window.rows),
            _figure(window.ratio_abs_minus_1, ".1e"),
            _figure(window.clipfrac, ".0%"),
            _cause(window),
        )
        for window in windows[max(0, end - limit) : end]
    ]
    return [("window", "verdict", "rows", "|ratio - 1|", "clipped", "first cause"), *rows]
