"""The HTML report's charts, as plain geometry. Each has a bounded number of marks, whatever the run's size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from paritycheck.result import HeatMap, Result, Site
from paritycheck.result.log_probs import LogProb
from paritycheck.result.standards import Series

MAX_COLUMNS = 240
MAX_STEP_ROWS = 40
LEAST_POINTS, MAX_POINTS = 2, 300
HEAT_LEVELS = 8

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Cell:
    x: int
    y: int
    kind: str
    title: str


@dataclass(frozen=True)
class Grid:
    columns: int
    rows: int
    cells: list[Cell]
    # Row labels for the map; the ends of the scale for the heat map.
    labels: list[str]


@dataclass(frozen=True)
class Line:
    name: str
    kind: str
    # x, y and the tooltip.
    points: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Plot:
    """Coordinates are percentages of the plotting area, from its top left."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    caption: str = ""
    failed: bool = False
    rules: list[tuple[float, str]] = field(default_factory=list)


def _bins(total: int, most: int) -> list[range]:
    count = min(total, most)
    return [range(index * total // count, (index + 1) * total // count) for index in range(count)]


def _span(first: object, last: object) -> str:
    return str(first) if first == last else f"{first} to {last}"


def site_map(sites: Sequence[Site]) -> Grid | None:
    """Sites run across and steps down. A cell takes the worst state of what it covers."""
    if all(site.bit_exact == site.compared for site in sites):
        return None
    steps = sorted({step for site in sites for step, _, _ in site.steps})
    step_bins = _bins(len(steps), MAX_STEP_ROWS)
    row_of = {steps[index]: row for row, members in enumerate(step_bins) for index in members}
    labels = [f"step {_span(steps[members[0]], steps[members[-1]])}" for members in step_bins]
    if not all(site.steps for site in sites):
        labels.append("no step")
    columns, cells = _bins(len(sites), MAX_COLUMNS), []
    for column, members in enumerate(columns):
        by_row: dict[int, list[tuple[Site, int, int]]] = {}
        for site in sites[members.start : members.stop]:
            counts = [(row_of[step], compared, exact) for step, compared, exact in site.steps]
            for row, compared, exact in counts or [(len(labels) - 1, site.compared, site.bit_exact)]:
                by_row.setdefault(row, []).append((site, compared, exact))
        for row, found in by_row.items():
            unequal = [site for site, compared, exact in found if exact < compared]
            failing = [site for site in unequal if site.waived is None and not site.accepted]
            kind = "differs" if failing else "waived" if unequal else "exact"
            name = (failing or unequal or [found[0][0]])[0].site
            more = f" and {len(members) - 1} sites near it" if len(members) > 1 else ""
            tally = f"{sum(exact for _, _, exact in found)} of {sum(compared for _, compared, _ in found)} bit-exact"
            cells.append(Cell(column, row, kind, f"{name}{more}, {labels[row]}: {tally}"))
    return Grid(len(columns), len(labels), cells, labels)


def heat_grid(heat: HeatMap | None) -> Grid | None:
    if heat is None or not heat.cells:
        return None
    finite = [value for row in heat.cells for value in row if 0 < value < math.inf]
    low, high = min(finite, default=1.0), max(finite, default=1.0)
    decades = math.log(high) - math.log(low)
    cells = []
    for y, row in enumerate(heat.cells):
        for x, value in enumerate(row):
            if not math.isfinite(value):
                cells.append(Cell(x, y, "nan", "NaN or infinite"))
            elif value:
                share = (math.log(value) - math.log(low)) / decades if decades else 1.0
                cells.append(Cell(x, y, f"heat{round(share * (HEAT_LEVELS - 1))}", f"{value:.3g}"))
    return Grid(len(heat.cells[0]), len(heat.cells), cells, [f"{low:.1e}", f"{high:.1e}"] if finite else [])


def linear(values: Sequence[float], flip: bool = False) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    # Halves, so that the range of two huge values stays finite.
    low, high = min(values, default=0.0) / 2, max(values, default=0.0) / 2

    def place(value: float) -> float:
        share = (value / 2 - low) / (high - low) if high > low else 0.5
        return round(4 + 92 * (1 - share if flip else share), 2)

    ends = sorted({low * 2, high * 2})
    digits = next((n for n in range(4, 17) if len({f"{end:.{n}g}" for end in ends}) == len(ends)), 17)
    return place, [(place(end), f"{end:.{digits}g}") for end in ends]


def logarithmic(values: Sequence[float]) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Zero has a line of its own at the bottom."""
    exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
    low = math.floor(min(exponents))
    high = max(math.ceil(max(exponents)), low + 1)

    def height(exponent: float) -> float:
        return round(84 - 80 * (exponent - low) / (high - low), 2)

    def place(value: float) -> float:
        return 96.0 if value == 0 else height(math.log10(value)) if value < math.inf else 0.0

    ticks = [(height(exponent), f"1e{exponent}") for exponent in range(high, low - 1, -math.ceil((high - low) / 5))]
    return place, [*ticks, (96.0, "0")]


def error_growth(result: Result) -> Plot | None:
    known = [
        (depth, site.distance or (site.difference.max_rel if site.difference else 0.0))
        for depth, site in enumerate(result.sites)
        if site.distance is not None or site.difference or site.bit_exact == site.compared
    ]
    unknown = len(result.sites) - len(known)
    # A few sizes among many that are missing show no course.
    if (sized := sum(bool(error) for _, error in known)) < LEAST_POINTS or sized < unknown / 4:
        return None
    worst = [max(known[part.start : part.stop], key=lambda pair: pair[1]) for part in _bins(len(known), MAX_POINTS)]
    x, _ = linear([0, len(result.sites) - 1])
    y, y_ticks = logarithmic([error for _, error in worst])
    points = [(x(depth), y(error), f"{result.sites[depth].site}: {error:.2e}") for depth, error in worst]
    caption = (
        "The size of the difference over that of the tensor, in the values that were kept, for each site in order."
    )
    caption += f" {unknown} differing sites have no size." if unknown else ""
    line = Line("relative error", "bad dots" if unknown else "bad", points)
    return Plot("Error along depth", [line], [(4, "first site"), (96, "last site")], y_ticks, caption)


def log_prob_gaps(log_prob: LogProb | None) -> Plot | None:
    if log_prob is None or not log_prob.log_prob_mean_abs_diff:
        return None
    steps = _thinned(log_prob.steps)
    curves = {
        ("rounding", "reference"): [(step.step, step.latent_rounding) for step in steps],
        ("gap", "run"): [(step.step, step.log_prob_mean_abs_diff) for step in steps],
    }
    figures = [value for pairs in curves.values() for _, value in pairs if value is not None]
    x, x_ticks = linear([step.step for step in steps])
    y, y_ticks = logarithmic([*figures, log_prob.clip_range])
    lines = [
        Line(name, kind, [(x(step), y(v), f"{name} at step {step}: {v:.2e}") for step, v in pairs if v is not None])
        for (name, kind), pairs in curves.items()
    ]
    caption = "The mean gap at each step. Rounding is the gap that storing the next latent gives by itself."
    ticks = [(place, f"step {label}") for place, label in x_ticks]
    return Plot("Log-prob gap", lines, ticks, y_ticks, caption, rules=[(y(log_prob.clip_range), "clip range")])


def _thinned(items: Sequence) -> Sequence:
    return [items[part.start] for part in _bins(len(items), MAX_POINTS)]


def metric_plot(series: Series) -> Plot:
    def finite(points: Sequence[tuple[float | None, float]]) -> Pairs:
        placed = [(index if step is None else step, value) for index, (step, value) in enumerate(points)]
        return _thinned([(step, value) for step, value in placed if math.isfinite(step) and math.isfinite(value)])

    curves = {
        ("standard", "reference"): series.recorded or (),
        ("run", "bad" if series.failures else "run"): series.observed,
    }
    drawn = {key: finite(points) for key, points in curves.items() if points}
    x, x_ticks = linear([step for pairs in drawn.values() for step, _ in pairs])
    y, y_ticks = linear([value for pairs in drawn.values() for _, value in pairs], flip=True)
    lines = [
        Line(name, kind, [(x(step), y(value), f"{name} at step {step}: {value!r}") for step, value in pairs])
        for (name, kind), pairs in drawn.items()
    ]
    hidden = any(not math.isfinite(value) for points in curves.values() for _, value in points)
    caption = series.failures[0] if series.failures else "NaN and infinite points are not drawn." if hidden else ""
    return Plot(series.name, lines, x_ticks, y_ticks, caption, failed=bool(series.failures))
