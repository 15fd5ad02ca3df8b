"""The HTML report: one file that loads nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from paritycheck.report import charts, summary
from paritycheck.report.details import SITE_HEADER, sections, site_row
from paritycheck.report.text import printable
from paritycheck.report.window_chart import window_plots
from paritycheck.result import Result

TABLE_ROWS = 100
MAX_ITEMS = 200
MAX_METRICS = 48


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render(result: Result) -> str:
    environment = Environment(
        loader=PackageLoader("paritycheck.report", "templates"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Failed series first, then those that a standard checked.
    metrics = sorted(result.metrics, key=lambda series: (not series.failures, series.recorded is None))
    return environment.get_template("report.html").render(
        result=result,
        verdict=result.verdict,
        headline=summary.headline(result),
        remarks=[*summary.qualifiers(result), *summary.reasons(result)],
        extent=[
            *filter(None, (summary.coverage_line(result), *summary.origin_lines(result), summary.gap_line(result)))
        ],
        next_step=summary.next_step(result),
        items=summary.items(result),
        max_items=MAX_ITEMS,
        # The table of all sites stands in for the differences.
        sections=[section for section in sections(result, TABLE_ROWS) if section.title != "Differences"],
        site_map=charts.site_map(result.sites),
        heat=charts.heat_grid(result.heat_map),
        plots=[
            *window_plots(result),
            *filter(None, (charts.error_growth(result), charts.log_prob_gaps(result.log_prob))),
        ],
        metrics=[*map(charts.metric_plot, metrics[:MAX_METRICS])],
        site_header=SITE_HEADER,
        site_rows=[[int(site.bit_exact < site.compared), *map(printable, site_row(site))] for site in result.sites],
    )
