"""What a standard is recorded from, and checked against."""

from dataclasses import dataclass, field

from paritycheck.dump.opened import Event
from paritycheck.dump.schema import Side
from paritycheck.numerics.dtypes import short
from paritycheck.result import PASSES, Facts, Verdict
from paritycheck.result.log_probs import LogProb
from paritycheck.run.run import Run
from paritycheck.standards.digests import Trace, trace
from paritycheck.standards.format import Metrics, Portable, Provenance, SideDigests
from paritycheck.standards.gradients import Pins, pin_gradients
from paritycheck.standards.metrics import round_up
from paritycheck.standards.provenance import machine_class, of_dump, of_this_machine

# Two fp32 ULPs of a log-prob near 1. A gap below it is rounding, even where the recording happened to show none.
LEAST_BOUND = 2.4e-7


@dataclass(frozen=True, kw_only=True)
class Observation:
    name: str
    facts: Facts
    # Before the standard has its say.
    verdict: Verdict
    # None where the run has no stream.
    metrics: Metrics | None
    provenance: Provenance
    # None where the run has no dump.
    machine_class: str | None = None
    traces: dict[Side, Trace] = field(default_factory=dict)
    gradients: Pins = field(default_factory=dict)

    @property
    def digests(self) -> dict[Side, SideDigests]:
        return {side: each.summary() for side, each in self.traces.items()}


def events_by_side(run: Run) -> dict[Side, list[Event]]:
    events: dict[Side, list[Event]] = {}
    for sides in run.split:
        for side in sorted(sides.present):
            events.setdefault(side, []).extend(sides.events[side])
    return events


def observe(run: Run, facts: Facts, verdict: Verdict) -> Observation:
    name, split, metrics = run.name, run.split, run.metrics
    if not split:
        return Observation(name=name, facts=facts, verdict=verdict, metrics=metrics, provenance=of_this_machine())
    events = events_by_side(run)
    calls = {side: [event for event in found if event.record.kind == "call"] for side, found in events.items()}
    return Observation(
        name=name,
        facts=facts,
        verdict=verdict,
        metrics=metrics,
        provenance=of_dump([sides.dump.path for sides in split], calls),
        machine_class=machine_class(calls),
        traces={side: trace(found) for side, found in events.items()},
        gradients=pin_gradients([sides.dump for sides in split]),
    )


def log_prob_bound(log_prob: LogProb | None) -> float | None:
    """At parity the gap is a mean of rounding errors, which another machine draws afresh.

    The margin shrinks as the samples grow, so that such a draw passes the bound less than once in 500 times from four
    samples up.
    """
    if log_prob is None or not log_prob.log_prob_mean_abs_diff < 1e100:
        return None
    margin = 2 + 24 / max(log_prob.samples, 1)
    return max(round_up(margin * log_prob.log_prob_mean_abs_diff, 2), LEAST_BOUND)


def portable_part(facts: Facts, verdict: Verdict) -> Portable:
    return Portable(
        parity=verdict in PASSES,
        rows=facts.rows.paired,
        sites=len(facts.sites),
        tensors=facts.tensors.compared,
        step_observed=bool(facts.coverage.step_observed),
        entry_dtypes={
            entry.site: ", ".join(map(" ".join, zip(facts.sides, map(short, entry.dtypes), strict=True)))
            for entry in facts.entry_dtypes
        },
        log_prob_bound=log_prob_bound(facts.log_prob),
    )
