"""unknown: where a difference begins, when no other cause says why."""

import numpy as np

from paritycheck.dump.sites import GUIDED
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.modules.circumstances import opening, root_evidence
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.symptoms import Rootless, Symptom, UnequalRoot, UnequalStep
from paritycheck.measure.modules.views import View
from paritycheck.numerics.casts import relate, relative_distance
from paritycheck.result import Finding
from paritycheck.rules.rule import ONLY_SAYS_THAT_VALUES_DIFFER, Rule


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case UnequalRoot(view, root) if symptom.values is not None:
            return beyond_rounding(case, view, root, symptom.values)
        case Rootless(view):
            return _first_unequal(case, view)
        case UnequalStep(_, site) if site != GUIDED:
            summary = "This tapped tensor differs, and all that was recorded before it is equal."
            fix = "Tap the tensors that it is made from."
            return Finding(cause="unknown", site=site, confidence="likely", summary=summary, fix=fix)
    return None


def beyond_rounding(case: Case, view: View, root: Root, values: tuple[np.ndarray, np.ndarray]) -> Finding:
    """For a difference that rounding cannot make."""
    relation = relate(*values)
    if values[0].shape != values[1].shape:
        size = f"in shape: {case.both(*(list(one.shape) for one in values))}."
    else:
        size = f"by {relative_distance(*values):.2g} of its norm, which is more than rounding."
    where = root.unit.path or "the DiT's forward"
    return Finding(
        cause="unknown",
        site=root.site,
        confidence="likely",
        summary=f"{opening(view, root)} {size}" + (f" {relation.sentence(case.who)}" if relation else ""),
        fix=f"Compare the two implementations of {where}, and any hooks on it."
        + (
            f" `dump --ops {root.unit.path}` names the first operator that differs."
            if root.unit.path and not root.unit.left.ops
            else ""
        ),
        evidence=root_evidence(case, view, root, values),
    )


def _first_unequal(case: Case, view: View) -> Finding:
    index = int(np.argmin(view.equal))
    values = view.plan.values(view.pair, index)
    return Finding(
        cause="unknown",
        site=view.plan.sites[index],
        confidence="likely",
        summary="This is the first site that differs, and nothing recorded before it says why.",
        fix="Record the modules before it, without --sites.",
        evidence=size_of(*values) if values else (),
        capture=None if values else case.capture,
    )


RULE = Rule(
    id="unknown",
    title="On equal inputs and weights, a module's output differs by more than rounding.",
    evidence="No other rule explains the difference. The finding says where it begins, and how large it is.",
    fix="Compare the two implementations of the module. `dump --values all --ops MODULE` names the first "
    "operator that differs.",
    explains={1000: explain},
    unacceptable=ONLY_SAYS_THAT_VALUES_DIFFER,
)
