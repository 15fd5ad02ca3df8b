"""token-order: a tensor holds the same tokens on both sides, in another order."""

from itertools import combinations

import numpy as np

from paritycheck.comparator.evidence.case import Case, load_both, within_rounding
from paritycheck.comparator.evidence.symptoms import Symptom, UnequalInput, UnequalRoot
from paritycheck.numerics.dtypes import is_float, same_bits, widen
from paritycheck.result import Finding


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case UnequalInput(view, index):
            site, where = view.plan.sites[index], "This input"
            values = load_both(view.plan.tensors(view.pair, index))
        case UnequalRoot(_, root) if symptom.beyond_rounding:
            site, where = root.site, f"What it computes for {root.child}" if root.child else "Its output"
            values = symptom.values
        case _:
            return None
    if values is None or (found := _reordering(case, *values)) is None:
        return None
    how, exact = found
    return Finding(
        cause="token-order",
        site=site,
        confidence="confirmed" if exact else "likely",
        summary=f"{where} has the same tokens on both sides{'' if exact else ', to within rounding'}, {how}.",
        fix=f"Join or lay out the tokens in the {case.who[1]}'s order. If the order is undone later, and the DiT's "
        "output is equal, list this site under `incomparable` in a family file.",
    )


def _reordering(case: Case, left: np.ndarray, right: np.ndarray) -> tuple[str, bool] | None:
    """In words, and whether that order gives equal bits. A token is a vector along the last dimension."""
    if left.size != right.size or min(left.ndim, right.ndim) < 2 or not left.shape[-1] == right.shape[-1] > 1:
        return None
    if not (is_float(left.dtype.name) and is_float(right.dtype.name)) or not left.size or within_rounding(left, right):
        return None
    for first, second in combinations(range(left.ndim - 1), 2):
        if within_rounding(swapped := left.swapaxes(first, second), right):
            return f"with dimensions {first} and {second} swapped", same_bits(np.ascontiguousarray(swapped), right)
    if left.shape != right.shape:
        return None
    for axis in (axis for axis in range(left.ndim - 1) if left.shape[axis] > 1):
        ours, theirs = (np.moveaxis(one, axis, 0).reshape(one.shape[axis], -1) for one in (left, right))
        start = int(np.argmin(np.abs(widen(ours) - widen(theirs[:1])).sum(axis=1)))
        if start and within_rounding(rolled := np.roll(ours, -start, axis=0), theirs):
            how = f"but the {case.who[0]}'s first {start} of {len(ours)} come last in the {case.who[1]}"
            return how, same_bits(rolled, theirs)
    tokens = [sorted(token.tobytes() for token in one.reshape(-1, one.shape[-1])) for one in (left, right)]
    return ("in another order", True) if left.dtype == right.dtype and tokens[0] == tokens[1] else None
