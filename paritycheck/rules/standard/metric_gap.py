"""metric-gap: a log-prob gap in the metric stream that looks better than it is."""

from collections.abc import Iterator
from dataclasses import replace

from paritycheck.result import Finding
from paritycheck.result.entry import Entry, warning
from paritycheck.result.log_probs import LogProb
from paritycheck.rules.rule import Rule
from paritycheck.standards.format import Metrics
from paritycheck.standards.metrics import gap_warnings


def metric_entries(metrics: Metrics, measured: LogProb | None) -> Iterator[Entry]:
    for summary in gap_warnings(metrics, measured):
        finding = Finding(
            cause=RULE.id, site="log_prob_mean_abs_diff", confidence="likely", summary=summary, fix=RULE.fix or ""
        )
        yield replace(warning(finding, "run"), text=summary)


RULE = Rule(
    id="metric-gap",
    effect="warning",
    title="The log-prob gap in a metric stream looks better than it is.",
    evidence="The gap starts at exactly zero, or it is tiny beside a large gap in the model's outputs. A broken "
    "run can have a smaller gap than a perfect one.",
    healthy="A trainer that recomputes its old log-probs logs zero by construction, and may well be healthy.",
    fix="Compare dumps of both sides.",
)
