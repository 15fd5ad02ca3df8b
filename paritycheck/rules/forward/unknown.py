"""unknown: where a difference begins, when no other cause says why."""

import math

import numpy as np

from paritycheck.dump.sites import GUIDED
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.modules.circumstances import opening, root_evidence
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.symptoms import Rootless, Symptom, UnequalRoot, UnequalStep
from paritycheck.measure.modules.views import View
from paritycheck.numerics.casts import relate, relative_distance
from paritycheck.numerics.guidance import fit
from paritycheck.result import Finding
from paritycheck.rules.rule import ONLY_SAYS_THAT_VALUES_DIFFER, Rule
from paritycheck.words import percent


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case UnequalRoot(view, root) if symptom.values is not None:
            return beyond_rounding(case, view, root, symptom.values)
        case Rootless(view):
            return _first_unequal(case, view)
        case UnequalStep(_, site) if site != GUIDED:
            summary = "This tapped tensor differs, and all that was recorded before it is equal."
            fix = "Tap the tensors that it is made from."
            title = "a tapped tensor that differs"
            return Finding(cause="unknown", title=title, site=site, confidence="likely", summary=summary, fix=fix)
    return None


def beyond_rounding(case: Case, view: View, root: Root, values: tuple[np.ndarray, np.ndarray]) -> Finding:
    """For a difference that rounding cannot make."""
    relation = relate(*values)
    if values[0].shape != values[1].shape:
        size = f"in shape: {case.both(*(list(one.shape) for one in values))}."
    else:
        size = f"by {relative_distance(*values):.2g} of its norm, which is more than rounding."
    what = "result" if root.child else "output"
    where = root.unit.path or "the DiT's forward"
    return Finding(
        cause="unknown",
        title=f"{what} {how_it_differs(*values)}, from equal inputs and weights,",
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


def how_it_differs(left: np.ndarray, right: np.ndarray) -> str:
    """The left against the right, as in "1.0% too large"."""
    if left.shape != right.shape:
        return "of another shape"
    scaled, distance = fit(left, [right]), relative_distance(left, right)
    if not math.isfinite(distance):
        return "not finite on one side"
    gain = float(scaled.weights[0]) - 1
    if gain > -1 and scaled.left_over < abs(gain) / 2:
        return f"{percent(abs(gain))} too {'large' if gain > 0 else 'small'}"
    return f"{percent(distance)} off"


def _first_unequal(case: Case, view: View) -> Finding:
    index = int(np.argmin(view.equal))
    values = view.plan.values(view.pair, index)
    return Finding(
        cause="unknown",
        title="the first difference",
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
