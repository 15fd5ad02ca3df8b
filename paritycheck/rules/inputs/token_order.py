"""token-order: a tensor holds the same tokens on both sides, in another order."""

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from paritycheck.measure.case import Case, load_both
from paritycheck.measure.limits import within_rounding
from paritycheck.measure.modules.symptoms import Symptom, UnequalInput, UnequalRoot
from paritycheck.numerics.dtypes import cast, epsilon, is_float, same_bits, widen
from paritycheck.result import Finding
from paritycheck.result.entry import BEFORE_THE_DIT, Entry
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow

_MOST_LATENTS = 256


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


def _nothing_paired(case: Case) -> Iterator[Entry]:
    """That alone is no fault, since some trainers noise their latents afresh."""
    matching = case.judgement.matching
    unpaired = [row for row, _ in matching.pairing.partners.unpaired]
    if unpaired and not matching.pairs and (finding := reordered_latent(case, unpaired[0])):
        yield Entry(rule=finding.cause, effect="doubt", scope="rows", finding=finding, position=BEFORE_THE_DIT)


def reordered_latent(case: Case, row: DumpRow) -> Finding | None:
    """Rows pair on their latents, so one that is laid out in another way has no partner."""
    if (ours := row.latent.load()) is None or not is_float(ours.dtype.name):
        return None
    peers = {other.latent_digest: other for other in case.rows[1] if other.timestep() == row.timestep()}
    for other in islice(peers.values(), _MOST_LATENTS):
        theirs = other.latent.load()
        if theirs is not None and _same_numbers(ours, theirs):
            how, _ = _reordering(case, ours, theirs) or ("in another order", True)
            return Finding(
                cause="token-order",
                site=row.event.layout.slots[0].site,
                confidence="confirmed",
                summary=f"The {case.who[0]}'s latent has the same numbers as one of the {case.who[1]}'s, {how}.",
                fix=f"Pack or lay out the latent in the {case.who[1]}'s order.",
            )
    return None


def _same_numbers(left: np.ndarray, right: np.ndarray) -> bool:
    if left.size != right.size or not is_float(right.dtype.name) or np.array_equal(left, right):
        return False
    coarser = max(left.dtype.name, right.dtype.name, key=epsilon)
    ours, theirs = (np.sort(widen(cast(one, coarser)), axis=None) for one in (left, right))
    return np.array_equal(ours, theirs)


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


RULE = Rule(
    id="token-order",
    title="A tensor holds the same tokens on both sides, in another order.",
    evidence="It is found in an input, or in what a module makes from equal inputs. Inside the model it needs "
    "`--values all`.",
    healthy="An order that is undone later, before the model's output. List such a site under `incomparable` in a "
    "family file.",
    fix="Join or lay out the tokens in the rollout's order.",
    checks=(_nothing_paired,),
    explains={80: explain},
)
