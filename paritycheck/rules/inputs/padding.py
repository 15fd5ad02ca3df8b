"""padding: an input or a table has another length, or a mask differs or is missing."""

import math

import numpy as np

from paritycheck.measure.case import Case, load_both
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.symptoms import (
    LoneInputs,
    Symptom,
    UnequalInput,
    UnequalRoot,
)
from paritycheck.measure.modules.views import View
from paritycheck.model.parts import squeezed
from paritycheck.numerics.casts import overlap, relative_distance
from paritycheck.numerics.dtypes import same_bits, widen
from paritycheck.pairing.implementations import differ
from paritycheck.result import Confidence, Finding
from paritycheck.rules.rule import Rule

_FIX = "Give the {}'s DiT the prompt's embedding with the length, the padding and the mask that the {} used."
_POSITIONS_FIX = "Give the {}'s DiT the tokens that the {}'s had, and a position for each."


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case UnequalInput(view, index):
            return _other_padding(case, view, index)
        case LoneInputs(view):
            return _lone_mask(case, view)
        case UnequalRoot(_, root):
            return _other_length(case, root, symptom.values)
    return None


def _other_padding(case: Case, view: View, index: int) -> Finding | None:
    site, tensors = view.plan.sites[index], view.plan.tensors(view.pair, index)
    shapes = case.both(*(list(tensor.shape) for tensor in tensors))
    values = load_both(tensors)
    summary, confirmed = None, True
    if tensors[0].shape != tensors[1].shape:
        if len(tensors[0].shape) != len(tensors[1].shape):
            return None
        if values and not same_bits(*overlap(*values)[:2]) and _is_evened_out(view, index):
            return None
        summary = _extra_length(case, *values) if values else None
        confirmed = summary is not None
        if values and summary is None:
            return None
        summary = f"{shapes}. {summary or 'The values were not kept.'}"
    elif values and site in view.pair.left.view.masks and np.any(widen(values[0]) != widen(values[1])):
        summary = (
            f"The masks differ. Positions that are not zero: {case.both(*map(np.count_nonzero, map(widen, values)))}."
        )
    elif values and values[0].ndim >= 3:
        summary = _other_filling(case, *values)
    if summary is None:
        return None
    confidence: Confidence = "confirmed" if confirmed else "likely"
    fix = _POSITIONS_FIX if site in view.pair.left.view.positions else _FIX
    return Finding(cause="padding", site=site, confidence=confidence, summary=summary, fix=fix.format(*case.who))


def _is_evened_out(view: View, index: int) -> bool:
    """Whether one implementation pads the input itself, to the length that the other is given."""
    if not differ(*(row.event.layout for row in view.pair)):
        return False
    shapes = [squeezed(tensor.shape) for tensor in view.plan.tensors(view.pair, index)]
    shorter = int(math.prod(shapes[1]) < math.prod(shapes[0]))
    taken = {squeezed(slot.shape) for slot in view.pair[shorter].event.layout.slots if slot.role == "argument"}
    return shapes[1 - shorter] in taken


def _close(left: np.ndarray, right: np.ndarray) -> bool:
    return (
        left.shape == right.shape
        and relative_distance(left, right) <= rounding_level(left.dtype.name, right.dtype.name) / 4
    )


def _extra_length(case: Case, left: np.ndarray, right: np.ndarray) -> str | None:
    longer = case.who[0 if left.size > right.size else 1]
    for end, turn in (("right", np.asarray), ("left", np.flip)):
        ours, theirs, rest = overlap(turn(left), turn(right))
        if _close(ours, theirs):
            filling = "values" if np.any(widen(rest)) else "zeros"
            return f"The shared part is equal; the {longer}'s tensor goes on with {filling} on the {end}."
    return None


def _other_filling(case: Case, left: np.ndarray, right: np.ndarray) -> str | None:
    """The same length, with the tokens at the other end, or with one side's padding zeroed."""
    tokens = [values.reshape(-1, values.shape[-1]) for values in (left, right)]
    used = [np.any(widen(rows) != 0, axis=1) for rows in tokens]
    if np.array_equal(*used) or (not (used[0] & used[1]).any() and used[0].sum() != used[1].sum()):
        return None
    if _close(tokens[0][used[0]], tokens[1][used[1]]):
        return "The tokens are equal, and the zero padding lies at other positions."
    if _close(*(rows[used[0] & used[1]] for rows in tokens)):
        return (
            "The tokens are equal except where one side has zeros. "
            f"Tokens that are not zero: {case.both(*map(np.sum, used))}."
        )
    return None


def _lone_mask(case: Case, view: View) -> Finding | None:
    """A mask that one side alone is given, and that hides something."""
    for side, sites in enumerate(view.plan.one_sided):
        row = view.pair[side]
        for site in sites:
            mask = row.values(site) if site in row.view.masks else None
            if mask is not None and len(np.unique(widen(mask))) > 1:
                summary = f"Only the {case.sides[side]} call has this mask, so the other attends to the padding."
                return Finding(
                    cause="padding", site=site, confidence="likely", summary=summary, fix=_FIX.format(*case.who)
                )
    return None


def _other_length(case: Case, root: Root, values: tuple[np.ndarray, np.ndarray] | None) -> Finding | None:
    """A module that is given no rows makes a table, such as RoPE's, with an entry for each token."""
    shapes = [tensor.shape for tensor in root.tensors]
    takes_rows = any(slot.split for slot, _ in root.unit.left.arguments.values())
    if root.child or not root.unit.path or takes_rows or len(shapes[0]) != len(shapes[1]):
        return None
    lengths = [(ours, theirs) for ours, theirs in zip(*shapes, strict=True) if ours != theirs]
    if len(lengths) != 1:
        return None
    (shorter, longer), lacking = sorted(lengths[0]), case.sides[lengths[0][1] < lengths[0][0]]
    summary = (
        f"It makes a table whose length is {case.both(*lengths[0])}, so on the {lacking} side the tokens {shorter} to "
        f"{longer - 1} have no entry."
    )
    if values is not None:
        summary += f" The first {shorter} entries {'are equal' if _close(*overlap(*values)[:2]) else 'differ too'}."
    fix = (
        "Build this table for the same length on both sides: that of the padded sequence, and not of its valid tokens."
    )
    return Finding(cause="padding", site=root.site, confidence="confirmed", summary=summary, fix=fix)


RULE = Rule(
    id="padding",
    title="The prompt's embedding, its mask or a table of positions has another length.",
    evidence="The two tensors are equal where they overlap, or the padding lies on another side, or only one side "
    "is given a mask.",
    fix="Use the rollout's length and mask.",
    explains={20: explain},
)
