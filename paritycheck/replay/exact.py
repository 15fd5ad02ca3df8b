"""What is judged exactly, whatever rounding lies around it: inputs, weights, adapters and settings.

The comparator names one cause for a module or an input, from a few rows. That is not enough once a cause is let pass,
so here every version of the weights, every weight and every unequal input is looked at.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from paritycheck.dump import sites
from paritycheck.explain.causes import explain
from paritycheck.explain.rows import examine_row
from paritycheck.measure.case import Case
from paritycheck.measure.modules.adapters import state_of, update
from paritycheck.measure.modules.roots import MODEL, unequal_inputs
from paritycheck.measure.modules.symptoms import UnequalInput
from paritycheck.measure.modules.views import ModulePair, View
from paritycheck.measure.modules.weights import differing, same_source
from paritycheck.numerics.dtypes import epsilon, widen
from paritycheck.pairing.sites.groups import Group
from paritycheck.replay.weights import Weights
from paritycheck.result import Finding

# The causes under which a side's module has other weights or settings, and must be replayed on its own.
UNLIKE: tuple[str, ...] = ("weight-cast", "weight-value", "lora-merge", "lora-missing", "lora-scale", "kernel")


def exact_findings(case: Case, groups: Sequence[Group], kinds: Collection[str], weights: Weights) -> Iterator[Finding]:
    """One for each module, input and kind of row; the caller merges them."""
    alike: dict[tuple, list[Group]] = {}
    for group in groups:
        pair = group.pairs[0]
        inputs = tuple(equal for site, equal in zip(group.plan.sites, group.equal, strict=True) if sites.is_input(site))
        alike.setdefault((group.plan, pair.left.record.weights, pair.right.record.weights, inputs), []).append(group)
    seen: set[tuple] = set()
    for found in alike.values():
        # Every module that differs in any of these rows is to be looked at.
        merged = replace(found[0], equal=np.logical_and.reduce([group.equal for group in found]))
        view = View(merged, found[0].pairs[0])
        for finding in (lead.finding for lead in examine_row(case, view)):
            if not finding.may_be_rounding:
                yield finding
            if finding.cause in kinds and finding.cause in UNLIKE and finding.site in view.units:
                yield from _other_weights(case, view.units[finding.site], finding.cause, weights)
        for index in unequal_inputs(view) if any(kind != "rounding" for kind in kinds) else ():
            for pair in (pair for group in found for pair in group.pairs):
                key = (view.plan.sites[index], *(one.digest for one in view.plan.tensors(pair, index)))
                if key not in seen:
                    seen.add(key)
                    other = copy.copy(view)
                    other.pair = pair
                    yield from filter(None, [explain(case, UnequalInput(other, index))])


def _other_weights(case: Case, unit: ModulePair, accepted: str, weights: Weights) -> Iterator[Finding]:
    """The weights of a module whose first cause is accepted, where that cause does not account for them."""
    for name in differing(unit, unit.left.weights):
        a, b = unit.left.weights[name].facts, unit.right.weights[name].facts
        if (
            same_source(a, b)
            or a.casts.get("float32") in b.round_trips.values()
            or b.casts.get("float32") in a.round_trips.values()
        ):
            continue
        merged = name == "weight" and (
            accepted == "lora-merge" or "merged" in (state_of(unit.left), state_of(unit.right))
        )
        if merged and _is_merge(unit, weights) is not False:
            continue
        what = "is not the base weight plus the adapter, rounded" if merged else "differs, and no cast explains it"
        yield Finding(
            cause="weight-value",
            site=unit.path or MODEL,
            confidence="confirmed",
            summary=f"Behind the accepted {accepted}, its {name} {what}.",
            fix=f"Load the same checkpoint and adapter on both sides, and check that the sync sends this {name}.",
        )


def _is_merge(unit: ModulePair, weights: Weights) -> bool | None:
    """Whether both sides' weights come to the same once each active adapter is added. None without their values."""
    totals, allowed = [], 0.0
    halves = unit.left, unit.right
    step = max(epsilon(half.row.record.autocast or half.weights["weight"].facts.dtype) for half in halves)
    for half in halves:
        weight = weights.find(half.weights["weight"].tensor, f"{unit.path}.weight")
        delta = update(half) if state_of(half) == "active" else np.zeros(())
        if weight is None or delta is None or delta.shape not in ((), weight.shape):
            return None
        totals.append(widen(weight) + delta)
        # The base, the factors, their product and the sum may each have been rounded.
        allowed = allowed + step * (np.abs(widen(weight)) + 2 * np.abs(delta) + 4 * np.sqrt(np.mean(np.square(delta))))
    return bool((np.abs(totals[0] - totals[1]) <= allowed).all())
