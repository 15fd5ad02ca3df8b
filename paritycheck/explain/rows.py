"""Find the causes of what differs in one row, from its inputs to its output."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from paritycheck.explain.causes import explain
from paritycheck.explain.leads import Lead
from paritycheck.measure.case import Case
from paritycheck.measure.dtypes import compute_dtype
from paritycheck.measure.modules.roots import find_roots, is_affected, output_differs, spreads, unequal_inputs
from paritycheck.measure.modules.symptoms import (
    LoneInputs,
    ModuleSettings,
    ModuleWeights,
    RanksDisagree,
    Rootless,
    Symptom,
    UnequalInput,
    UnequalRoot,
    WholeCall,
)
from paritycheck.measure.modules.views import View
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import widen
from paritycheck.numerics.guidance import fit
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.result.entry import AFTER_THE_DIT, BEFORE_THE_DIT

# On equal inputs and weights, these say how a module differs, and not whether that is more than rounding.
_OF_ARITHMETIC = ("kernel", "batch-shape", "compute-dtype", "unknown")
# A rounded timestep moves the factor by less than this, and a few elements would fit any factor.
_MOST_RESCALED, _ENOUGH_TO_FIT = 0.02, 16


def _leads(case: Case, symptom: Symptom, position: float, reaches_output: bool) -> list[Lead]:
    finding = explain(case, symptom)
    if finding and isinstance(symptom, UnequalRoot | Rootless) and finding.cause in _OF_ARITHMETIC:
        finding = replace(finding, may_be_rounding=True)
    return [Lead.of(finding, position, reaches_output)] if finding else []


def examine_row(case: Case, view: View) -> list[Lead]:
    reaches, unequal = output_differs(view), unequal_inputs(view)
    if view.plan.inputs_only:
        return [lead for at in unequal for lead in _leads(case, UnequalInput(view, at), view.position(at), True)]
    other_dtype = _leads(case, WholeCall(view), BEFORE_THE_DIT, reaches)
    leads = [*other_dtype, *_inputs(case, view, unequal, reaches, bool(other_dtype))]
    explained = set()
    for unit in (unit for unit in view.units.values() if is_affected(view, unit)):
        position = unit.exited or unit.entered or AFTER_THE_DIT - 1
        for symptom in (ModuleWeights(view, unit), ModuleSettings(unit)):
            for lead in _leads(case, symptom, position, reaches):
                # Under another compute dtype every weight is another cast; that is the same finding.
                if not (other_dtype and lead.finding.cause == "weight-cast"):
                    explained.add(unit.path)
                    leads.append(lead)
    for disagreement in _disagreeing_ranks(case, view, explained):
        leads += _leads(case, disagreement, 0, reaches)
    if other_dtype:
        return leads
    roots = list(find_roots(view, explained))
    # A mask that one side alone is given goes with the input that it covers, and is ranked behind it.
    behind_inputs = max(map(view.position, unequal), default=0)
    if roots and (mask := _leads(case, LoneInputs(view), behind_inputs, reaches)):
        leads += mask
        roots = [root for root in roots if root.unit in view.leaves]
    known = {lead.finding.site for lead in leads}
    for root in (root for root in roots if root.site not in known):
        leads += _leads(case, UnequalRoot(view, root), root.position, reaches and spreads(view, root.tensors[0]))
    return leads or _leads(case, Rootless(view), view.position(int(np.argmin(view.equal))), reaches)


def _inputs(case: Case, view: View, unequal: list[int], reaches: bool, other_dtype: bool) -> Iterator[Lead]:
    dtypes = compute_dtype(view.pair.left), compute_dtype(view.pair.right)
    has_other_time = any(view.pair.left.view.is_timestep(view.plan.sites[index]) for index in unequal)
    for index in (index for index in unequal if not (has_other_time and _is_scaled_latent(view, index))):
        ours, theirs = view.plan.tensors(view.pair, index)
        for lead in _leads(case, UnequalInput(view, index), view.position(index), reaches and spreads(view, ours)):
            if not (other_dtype and lead.finding.cause == "input-cast" and (ours.dtype, theirs.dtype) == dtypes):
                yield lead


def _is_scaled_latent(view: View, index: int) -> bool:
    """Many samplers scale the latent by a function of the timestep, so another timestep gives another factor."""
    values = view.plan.values(view.pair, index) if view.plan.sites[index] in view.pair.left.view.latents else None
    if values is None or values[0].shape != values[1].shape or values[0].dtype != values[1].dtype:
        return False
    ours, theirs = (widen(one)[values[0] != values[1]] for one in values)
    if len(ours) < _ENOUGH_TO_FIT:
        return False
    found = fit(ours, [theirs])
    return abs(found.weights[0] - 1) < _MOST_RESCALED and found.left_over < relative_distance(ours, theirs) / 2


def _disagreeing_ranks(case: Case, view: View, explained: Collection[str]) -> Iterator[RanksDisagree]:
    """The first such site on each side, unless a weight or a setting before it accounts for it."""
    for side, row in zip(case.sides, view.pair, strict=True):
        sites = row.event.disagreeing if isinstance(row.event, Assembled) else ()
        index = next((index for index, site in enumerate(view.plan.sites) if site in sites), None)
        if index is not None and all((view.units[path].entered or 0) > view.position(index) for path in explained):
            yield RanksDisagree(row, side, view.plan.sites[index])
