"""input-value, where an input is another row's or another step's."""

from paritycheck.dump.sites import is_timestep
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import Symptom, UnequalInput
from paritycheck.result import Finding

MIXED_UP = "Keep each sample's latents, timestep and prompt together when rows are shuffled, split or gathered."


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalInput):
        return None
    view, index = symptom.view, symptom.index
    site, (ours, _) = view.plan.sites[index], view.plan.tensors(view.pair, index)
    if (site, ours.digest) not in case.right_inputs:
        return None
    whose = "step: the step index is off" if is_timestep(site) else "row: rows are mixed up"
    summary = f"The {case.who[0]}'s value is, bit for bit, that of another {case.sides[1]} {whose}."
    fix = f"Give each latent the timestep of its own step. {MIXED_UP}" if is_timestep(site) else MIXED_UP
    return Finding(cause="input-value", site=site, confidence="confirmed", summary=summary, fix=fix)
