"""input-cast: an input of the DiT is a cast, a truncation or a rescaling of the other side's."""

from paritycheck.comparator.evidence.case import Case, compute_dtype
from paritycheck.comparator.evidence.symptoms import Symptom, UnequalInput
from paritycheck.comparator.pairing.rows import DumpRow
from paritycheck.dump.sites import input_name, is_timestep
from paritycheck.numerics.casts import relate
from paritycheck.numerics.dtypes import is_float, short
from paritycheck.result import Finding

_POLICY_DTYPES = ("float32", "bfloat16", "float16")


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalInput):
        return None
    view, index = symptom.view, symptom.index
    site, (ours, theirs) = view.plan.sites[index], view.plan.tensors(view.pair, index)
    values = view.plan.values(view.pair, index)
    relation = relate(*values) if values else None
    if ours.shape != theirs.shape or (relation is None and (values or ours.dtype == theirs.dtype)):
        return None
    if values and relation:
        summary = f"{case.show(*values)}. {relation.sentence(case.sides)}"
    else:
        summary = f"{case.both(short(ours.dtype), short(theirs.dtype))}. The values were not kept."
    policy = aligned_policy(view.pair.right)
    key = policy_key(view.pair.right, site)
    # A policy sets the dtype at the boundary. It cannot undo what was done to the value before.
    policy_helps = ours.dtype != theirs.dtype and is_float(ours.dtype) and key in policy
    if not case.is_training:
        fix = "Give both runs the same precision for this input, and for the encoder that makes it."
    elif policy_helps:
        fix = (
            f"Pass {input_name(site)} to the trainer's DiT in {short(theirs.dtype)}, as the rollout does, with no "
            "cast on "
            f'the way. In a recipe or an InputDtypePolicy, set {key} to "{policy[key]}".'
        )
    else:
        fix = "Pass the rollout's value as it is: remove this change from the path between the rollout and the DiT."
    arguments = ", ".join(f'{name}="{value}"' for name, value in policy.items())
    return Finding(
        cause="input-cast",
        site=site,
        confidence="confirmed" if relation and relation.exact else "likely",
        summary=summary,
        fix=fix,
        evidence=(f"The rollout's inputs follow InputDtypePolicy({arguments}).",) if case.is_training else (),
        settings=case.settings({f"policy.{key}": policy[key]} if policy_helps else {}),
    )


def policy_key(row: DumpRow, site: str) -> str:
    if is_timestep(site):
        return "timestep"
    return "latents" if site == row.event.layout.slots[0].site or site.endswith("audio_hidden_states") else "cond"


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
