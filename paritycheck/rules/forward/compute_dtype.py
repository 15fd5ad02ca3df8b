"""compute-dtype: the model, or one module, computes in another precision."""

import numpy as np

from paritycheck.measure.case import Case, autocast_fix, held_in_half
from paritycheck.measure.dtypes import compute_dtype, weight_dtype
from paritycheck.measure.limits import within_rounding
from paritycheck.measure.modules.adapters import suspect_weight
from paritycheck.measure.modules.roots import MODEL, Root
from paritycheck.measure.modules.symptoms import (
    ModuleSettings,
    Symptom,
    UnequalRoot,
    WholeCall,
)
from paritycheck.measure.modules.views import ModulePair, View
from paritycheck.numerics.casts import relate
from paritycheck.numerics.dtypes import short
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow

_ONE_DTYPE = "Compute this module in one dtype on both sides. Look in each forward for a cast or an autocast block."


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case WholeCall(view):
            return _whole_model(case, view)
        case ModuleSettings(unit):
            return _outside_autocast(case, unit)
        case UnequalRoot(view, root):
            return _one_module(case, view, root, symptom.values)
    return None


def _whole_model(case: Case, view: View) -> Finding | None:
    left, right = view.pair.left, view.pair.right
    ours, theirs = compute_dtype(left), compute_dtype(right)
    if ours is None or theirs is None or ours == theirs:
        return None
    return Finding(
        cause="compute-dtype",
        site=MODEL,
        confidence="confirmed",
        summary=f"The whole model computes in another dtype: {case.both(short(ours), short(theirs))}.",
        fix=(
            f"{autocast_fix(case, right)} Give its inputs and its weights the {case.who[1]}'s dtypes too; FSDP takes "
            "that of the weights as param_dtype."
        ),
        evidence=_states(case, view),
        settings=_autocast_setting(case, view),
    )


def _states(case: Case, view: View) -> tuple[str, ...]:
    ours, theirs = _state(view.pair.left), _state(view.pair.right)
    return (f"{case.both(ours, theirs)}.",) * (ours != theirs)


def _state(row: DumpRow) -> str:
    autocast = short(row.record.autocast) if row.record.autocast else "off"
    return f"(autocast {autocast}, weights {short(weight_dtype(row) or 'unseen')})"


def _autocast_setting(case: Case, view: View) -> dict[str, str]:
    ours, theirs = (row.record.autocast is not None for row in view.pair)
    return case.settings({"autocast": str(theirs).lower()} if ours != theirs else {})


def _outside_autocast(case: Case, unit: ModulePair) -> Finding | None:
    """A layer whose weights differ is not asked about its output, so it must be caught leaving autocast here."""
    halves = unit.left, unit.right
    if not all(half.is_matmul and half.outputs and half.row.record.autocast for half in halves):
        return None
    same_inputs = all(ours.dtype == theirs.dtype for _, ours, theirs in unit.arguments)
    if (unit.left.autocast is None) == (unit.right.autocast is None) or not same_inputs or not suspect_weight(unit):
        return None
    side = int(unit.right.autocast is None)
    dtypes = case.both(*(short(half.outputs[0].dtype) for half in halves))
    summary = f"The {case.who[side]} runs this layer outside its autocast. Its output is {dtypes}."
    return Finding(cause="compute-dtype", site=unit.path, confidence="confirmed", summary=summary, fix=_ONE_DTYPE)


def _one_module(case: Case, view: View, root: Root, values: tuple[np.ndarray, np.ndarray] | None) -> Finding | None:
    ours, theirs = root.tensors
    relation = relate(*values) if values else None
    relation = relation if relation is not None and relation.kind != "rescaled" else None
    halves = [held_in_half(one) for one in values] if values and within_rounding(*values, "bfloat16") else [None, None]
    what = f"What it passes to {root.child}" if root.child else "Its output"
    if ours.dtype != theirs.dtype:
        summary = f"{what} has another dtype on equal inputs: {case.both(short(ours.dtype), short(theirs.dtype))}."
    elif relation is not None:
        summary = f"{what} is rounded on one side."
    elif halves[0] != halves[1]:
        side = 0 if halves[0] else 1
        summary = (
            f"{what} is {short(ours.dtype)} on both sides, "
            f"but the {case.who[side]}'s values all fit {short(str(halves[side]))}."
        )
    else:
        return None
    left, right = view.pair.left, view.pair.right
    fix = _ONE_DTYPE
    if left.record.autocast != right.record.autocast:
        fix = autocast_fix(case, right)
    return Finding(
        cause="compute-dtype",
        site=root.site,
        confidence="confirmed" if ours.dtype != theirs.dtype or (relation and relation.exact) else "likely",
        summary=summary + (f" {relation.sentence(case.who)}" if relation else ""),
        fix=fix,
        evidence=_states(case, view),
        settings=_autocast_setting(case, view),
    )


RULE = Rule(
    id="compute-dtype",
    title="The whole model, or one module, computes in another dtype.",
    evidence="The dump records each call's autocast, and the dtype of every weight and output.",
    fix="Use the same dtype and autocast on both sides.",
    explains={100: explain},
)
