"""The HTML report's plot of a long run."""

from paritycheck.report.charts import MAX_POINTS, Line, Plot, linear, logarithmic
from paritycheck.report.windows import onset_lines, window_line
from paritycheck.result import Result
from paritycheck.result.windows import WindowVerdict


def _unequal_share(window: WindowVerdict) -> float:
    return 1 - window.bit_exact / window.compared if window.compared else 0.0


def window_plots(result: Result) -> list[Plot]:
    if len(result.windows) < 2:
        return []
    onset = result.onset
    marked = (onset.last_good, onset.first_bad) if onset else ()
    stride = -(-len(result.windows) // MAX_POINTS)
    shown = [each for place, each in enumerate(result.windows) if place % stride == 0 or each.number in marked]
    x, x_ticks = linear([window.number for window in result.windows])
    ticks = [(place, f"window {label}") for place, label in x_ticks]

    def lines(heights: dict[WindowVerdict, float]) -> list[Line]:
        kinds = {
            ("passed", "run"): [window for window in heights if window.passed],
            ("mismatch", "bad"): [window for window in heights if window.outcome == "mismatch"],
            ("not judged", "reference"): [w for w in heights if not w.passed and w.outcome != "mismatch"],
        }
        return [
            Line(name, kind, [(x(window.number), heights[window], window_line(window)) for window in own])
            for (name, kind), own in kinds.items()
            if own
        ]

    y, _ = linear([0.0, 1.0], flip=True)
    shares = lines({window: y(_unequal_share(window)) for window in shown})
    caption, y_ticks = " ".join(onset_lines(result)), [(y(0.0), "0%"), (y(1.0), "100%")]
    plots = [Plot("Unequal tensors in each window", shares, ticks, y_ticks, caption, failed=onset is not None)]
    ratios = {window: window.ratio_abs_minus_1 for window in shown if window.ratio_abs_minus_1 is not None}
    if ratios and result.log_prob:
        y, y_ticks = logarithmic([*ratios.values(), result.log_prob.clip_range])
        heights = {window: y(ratio) for window, ratio in ratios.items()}
        rules = [(y(result.log_prob.clip_range), "clip range")]
        caption = "The mean distance of the probability ratio from 1."
        plots.append(Plot("Ratio in each window", lines(heights), ticks, y_ticks, caption, rules=rules))
    return plots
