"""input-cast: an input of the DiT is a cast, a truncation or a rescaling of the other side's."""

from itertools import product

import numpy as np

from paritycheck.dump.schema import Layout
from paritycheck.dump.sites import input_name
from paritycheck.measure.case import Case
from paritycheck.measure.dtypes import compute_dtype
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.symptoms import Symptom, UnequalInput
from paritycheck.measure.modules.views import View
from paritycheck.model.units import rounded_on_its_way
from paritycheck.numerics.casts import Relation, relate, relative_distance
from paritycheck.numerics.dtypes import cast, is_float, short, widen
from paritycheck.pairing.implementations import families_on
from paritycheck.pairing.sites.timesteps import equal_in_units, unit_between
from paritycheck.result import Confidence, Finding
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow

_POLICY_DTYPES = ("float32", "bfloat16", "float16")


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalInput):
        return None
    view, index = symptom.view, symptom.index
    site, (ours, theirs) = view.plan.sites[index], view.plan.tensors(view.pair, index)
    values = view.plan.values(view.pair, index)
    relation = _relation(view, index, values) if values else None
    if relation is None and values and index in view.plan.taken and _are_given_alike(view, index):
        summary = (
            f"As {view.plan.taken[index][0]} receives it: {case.show(*values)}. The models are given the same time in "
            "their own units, and it is rounded at other points of its scaling."
        )
        fix = fix_where_taken(case, view, index)
        return Finding(cause="input-cast", site=site, confidence="likely", summary=summary, fix=fix)
    # Any two steps' timesteps are multiples of each other.
    if relation and relation.kind == "rescaled" and (site, ours.digest) in case.right_inputs:
        return None
    if ours.shape != theirs.shape or (relation is None and (values or ours.dtype == theirs.dtype)):
        return None
    if values and relation:
        summary = f"{case.show(*values)}. {relation.sentence(case.who)}"
    else:
        summary = f"{case.both(short(ours.dtype), short(theirs.dtype))}. The values were not kept."
    confidence: Confidence = "confirmed" if relation and relation.exact else "likely"
    if index in view.plan.taken:
        summary = f"As {view.plan.taken[index][0]} receives it: {summary}"
    if index in view.plan.taken or (index in view.plan.units and families_on(*_layouts(view)) is None):
        fix = fix_where_taken(case, view, index)
        return Finding(cause="input-cast", site=site, confidence=confidence, summary=summary, fix=fix)
    policy = aligned_policy(view.pair.right)
    key = policy_key(view.pair.right, site)
    # A policy sets the dtype at the boundary. It cannot undo what was done to the value before.
    policy_helps = ours.dtype != theirs.dtype and is_float(ours.dtype) and key in policy
    arguments = ", ".join(f'{name}="{value}"' for name, value in policy.items())
    helper = f"paritycheck.InputDtypePolicy({arguments}) gives a trainer's inputs the rollout's dtypes."
    return Finding(
        cause="input-cast",
        site=site,
        confidence=confidence,
        summary=summary,
        fix=_fix(case, input_name(site), theirs.dtype if policy_helps else None, relation),
        evidence=(helper,) * (case.is_training and policy_helps),
        settings=case.settings({f"policy.{key}": policy[key]} if policy_helps else {}),
    )


def _are_given_alike(view: View, index: int) -> bool:
    ours, theirs = view.plan.given(view.pair, index)
    units = unit_between([view.pair], view.plan.taken[index][1])
    return units is not None and equal_in_units(ours, theirs, units)


def _layouts(view: View) -> tuple[Layout, Layout]:
    return view.pair.left.event.layout, view.pair.right.event.layout


def _is_fp8(left: np.ndarray, right: np.ndarray) -> bool:
    pairs = product(((left, right), (right, left)), ("float8_e4m3fn", "float8_e5m2"))
    return any((widen(cast(a, dtype)) == widen(b)).all() and (widen(a) != widen(b)).any() for (a, b), dtype in pairs)


def _relation(view: View, index: int, values: tuple[np.ndarray, np.ndarray]) -> Relation | None:
    found = relate(*values)
    # One number often equals its own cast to fp8 by chance, and nobody keeps a timestep in that.
    if view.pair.left.view.is_timestep(view.plan.sites[index]) and (not (found and found.exact) or _is_fp8(*values)):
        for source in (1, 0):
            if how := rounded_on_its_way(values[1 - source], values[source]):
                return Relation("value rounded", how, source)
        if found is None and _is_rounded_in_part(*values):
            return Relation("value rounded", "", exact=False)
    return found


def _is_rounded_in_part(left: np.ndarray, right: np.ndarray) -> bool:
    """A model may take a second stream's timestep in the same tensor, shifted from the one that was rounded."""
    if left.shape != right.shape or not relative_distance(left, right) < rounding_level("bfloat16"):
        return False
    ours, theirs = left.reshape(-1, 1), right.reshape(-1, 1)
    return any(rounded_on_its_way(a[at], b[at]) for at in (0, -1) for a, b in ((ours, theirs), (theirs, ours)))


def fix_where_taken(case: Case, view: View, index: int) -> str:
    """Each model scales or casts this input itself, so the other side's value or dtype could do more harm."""
    name, (ours, theirs) = input_name(view.plan.sites[index]), view.plan.given(view.pair, index)
    module = view.plan.taken[index][0] if index in view.plan.taken else "its time embedding"
    return (
        f"Make {module} receive the same {name} on both sides. The {case.who[0]}'s model takes it in "
        f"{short(ours.dtype)} and the {case.who[1]}'s in {short(theirs.dtype)}, and each scales or casts it in its own "
        "forward, so copying the other side's value or dtype is no fix."
    )


def _fix(case: Case, name: str, dtype: str | None, relation: Relation | None) -> str:
    """`dtype` is the rollout's, where the trainer has another."""
    if not case.is_training:
        return f"Give both runs the same precision for {name}, and for the encoder that makes it."
    if dtype is not None:
        return f"Pass {name} to the trainer's DiT in {short(dtype)}, as the rollout does, with no other cast."
    # Either side could have applied a scale.
    if relation is None or relation.kind == "rescaled" or not relation.exact:
        return f"Pass the trainer's DiT the same {name} that the rollout's DiT got, in the same units and dtype."
    return f"Remove the cast of {name} on its way to the {case.who[1 - relation.source]}'s DiT."


def policy_key(row: DumpRow, site: str) -> str:
    return {"timestep": "timestep", "latent": "latents"}.get(row.view.role(site), "cond")


def aligned_policy(rollout: DumpRow) -> dict[str, str]:
    """The input policy under which a trainer's inputs have the rollout's dtypes."""
    dtypes: dict[str, set[str]] = {"latents": set(), "cond": set(), "timestep": set()}
    for slot in rollout.event.layout.slots:
        if slot.role == "input" and is_float(slot.dtype):
            dtypes[policy_key(rollout, slot.site)].add(slot.dtype)
    forward = compute_dtype(rollout)
    policy = {}
    for key, found in dtypes.items():
        only = next(iter(found)) if len(found) == 1 else None
        if only is not None and only == forward and (key, only) != ("timestep", "float32"):
            policy[key] = "default"
        else:
            # Cond comes from the rollout in the dtypes that it had there, so passing it through is enough.
            policy[key] = short(only) if only is not None and only in _POLICY_DTYPES and key != "cond" else "none"
    return policy


RULE = Rule(
    id="input-cast",
    title="An input is a cast, a truncation or a multiple of the other side's.",
    evidence="The finding is confirmed when applying the cast, or a chain of casts, gives the other side's bits. "
    "It says whether the value changed, or only the dtype. The latent that the step starts from counts as "
    "an input too.",
    healthy="An input in another dtype or unit passes where the modules that take it are bit-exact all the same.",
    fix="Remove the cast, or make it on both sides.",
    explains={10: explain},
)
