"""Between two runs: the first update at which their gradients, or what the optimizer made of them, differ."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace

from paritycheck.dump.loss import Trained
from paritycheck.measure.case import Case
from paritycheck.measure.loss.errors import outputs_are_equal
from paritycheck.measure.loss.updates import norm_before_clipping
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, note
from paritycheck.rules.update.jobs import GRADIENT_SITE, UPDATE_SITE
from paritycheck.run.jobs import Job, JobUpdate, Whole
from paritycheck.run.ranks import Sharded
from paritycheck.run.rows import DumpRow
from paritycheck.words import listed

# The relative distances that adding up in another order explains, with a backward pass in fp32 and in half precision.
_ROUNDING_IN_SINGLE, _ROUNDING_IN_HALF = 0.01, 0.1
# The share of that which is left when both runs have one layout, and take their samples in one order.
_IN_ORDER = 1e-3
# Other shards have other samples of a weight, so the update's size is known only roughly.
_RESAMPLED = 0.25
# One weight's gradient may be this many times further off than the whole.
_ALONE = 3
# One whose share of the whole is below this part of the tolerance may be nothing but rounding, as a key's bias is.
_SLIGHT = 0.3
_SUM_THE_SHARES = (
    "The trainer splits its sequence: the backward pass of each gather must sum every rank's share of the gradient, "
    "and wait for it."
)
_AVERAGE_ONCE = (
    "Check how the loss is averaged over accumulation steps and ranks: a sum where the other run has a mean, or a "
    "division made twice."
)


@dataclass(frozen=True)
class _Before:
    """The two runs' calls and steps up to an update."""

    equal: bool
    # Each rank made the same calls on the same rows, so gradients were added up in one order.
    in_order: bool
    later_differ: bool


def _before(case: Case, updates: tuple[JobUpdate, JobUpdate], jobs: tuple[Job, Job]) -> _Before:
    times = [
        {
            rank: next((e.record.time for e in folder.events if e.record.seq >= seq), math.inf)
            for rank, (folder, seq) in u.places.items()
        }
        for u in updates
    ]

    def is_earlier(row: DumpRow, side: int = 0) -> bool:
        folder = row.event.folder
        return folder in jobs[side].files and row.record.time < times[side].get(folder.process.rank, 0)

    judgement = case.judgement
    pairs, partners = judgement.matching.pairs, judgement.matching.pairing.partners
    earlier = [pair for pair in pairs if is_earlier(pair.left)]
    alone = any(is_earlier(row) for row, _ in partners.unpaired) or any(
        is_earlier(r, 1) for r in partners.unpaired_right
    )
    steps_differ = any(pair.unequal and is_earlier(pair.left.parts[0]) for pair in judgement.step_pairs)

    def place(row: DumpRow) -> tuple[int, int, int]:
        return row.event.folder.process.rank, row.record.seq, row.position

    return _Before(
        equal=all(map(outputs_are_equal, earlier)) and not (alone or steps_differ),
        in_order=all(place(pair.left) == place(pair.right) for pair in earlier),
        later_differ=not all(map(outputs_are_equal, pairs)),
    )


def _digests(update: JobUpdate, field: Callable[[Trained], str | None]) -> dict[tuple[str, str, int], str | None]:
    return {(p.name, p.shard, p.size): field(p) for weight in update.weights.values() for p in weight.parts}


def _common(left: JobUpdate, right: JobUpdate) -> dict[str, tuple[Whole, Whole]]:
    """Empty unless both runs train the same weights under the same names, which flat copies do not have."""
    sizes = [{name: weight.size for name, weight in update.weights.items()} for update in (left, right)]
    return {name: (left.weights[name], right.weights[name]) for name in sizes[0]} if sizes[0] == sizes[1] else {}


def _distance(weights: dict[str, tuple[Whole, Whole]], scale: float) -> float:
    """About how far the left gradient is from `scale` times the right, from each weight's norm and sum."""
    both = weights.values()
    of_norms = math.hypot(*(a.norm - scale * b.norm for a, b in both))
    of_totals = math.hypot(*(a.total - scale * b.total for a, b in both))
    norms = math.hypot(*(max(a.norm, scale * b.norm) for a, b in both))
    totals = math.hypot(norms, *(max(abs(a.total), scale * abs(b.total)) for a, b in both))
    return max(of_norms / norms, of_totals / totals) if norms else 0.0


def _scale(left: float, right: float) -> float:
    return left / right if right else math.inf if left else 1.0


def _too_large(case: Case, what: str, scale: float, number: int) -> str:
    larger, smaller = case.sides if scale > 1 else case.sides[::-1]
    if scale in (0, math.inf):
        return f"The {smaller} run's {what} is zero at update {number}, and the {larger} run's is not."
    factor = max(scale, 1 / scale)
    times = f"{factor:.1f}" if factor >= 1.5 else f"{factor:.3g}"
    return (
        f"In the {larger} run, {what} {times} times too large from update {number}; "
        f"or as much too small in the {smaller} run."
    )


def check_repeats(case: Case) -> Iterator[Entry]:
    in_half = not case.training.dtypes <= {"float32", "float64"}
    for both in zip(*([job for job in case.training.jobs if job.side == side] for side in case.sides), strict=False):
        compared = yield from _compare(case, both, in_half)
        yield Entry(rule="gradient", effect="note", scope="loss", count=compared)


def _compare(case: Case, jobs: tuple[Job, Job], in_half: bool) -> Generator[Entry, None, int]:
    """Returns how many updates were compared."""
    theirs = {update.number: update for update in jobs[1].updates if update.is_whole}
    both = [
        (update, theirs[update.number]) for update in jobs[0].updates if update.is_whole and update.number in theirs
    ]
    tolerance = _ROUNDING_IN_HALF if in_half else _ROUNDING_IN_SINGLE
    remarked = False
    for count, (left, right) in enumerate(both, 1):
        if not math.isfinite(left.norm + right.norm):
            return count - 1
        finding = _before_clipping(case, left, right, tolerance)
        if finding and _before(case, (left, right), jobs).equal:
            yield replace(fault(finding, f"The runs' gradients differ from update {left.number}"), explains_rest=True)
            return count
        gradients, weights = ([_digests(u, field) for u in (left, right)] for field in (_gradient, _after))
        if gradients[0] == gradients[1] and weights[0] == weights[1]:
            continue
        before, common = _before(case, (left, right), jobs), _common(left, right)
        alike = gradients[0].keys() == gradients[1].keys()
        finding = None if gradients[0] == gradients[1] else _of_gradient(case, left, right, common, before, tolerance)
        if finding is None and before.equal:
            exact = gradients[0] == gradients[1]
            finding = _of_update(case, left, right, exact, tolerance if alike else _RESAMPLED)
            distance = _distance(common, 1) if common else None
            # The same sums in the same order can differ only in how the ranks' parts are added.
            beyond = alike and before.in_order and (distance or 0) > tolerance * _IN_ORDER
            if finding is None and not exact and (before.later_differ or beyond):
                finding = _of_rounding(left.number, distance)
        if finding is not None:
            entry = fault(finding, f"The runs' {finding.cause}s differ from update {left.number}")
            yield replace(entry, explains_rest=before.equal)
            return count
        if not before.equal:
            yield note("gradient", f"The runs differ before update {left.number}, so its gradients differ too.", "loss")
            return count - 1
        if not remarked:
            remarked = True
            yield note(
                "gradient",
                f"From update {left.number} the runs' gradients are in other shards, or differ in their last bits. "
                f"They were compared by their norms and sums, and agree within {tolerance:.0%}.",
                "loss",
            )
    return len(both)


def _before_clipping(case: Case, left: JobUpdate, right: JobUpdate, tolerance: float) -> Finding | None:
    """A clip that bites hides a factor on the gradient, or part of it."""
    ours, theirs = (norm_before_clipping(update, case.training.dtypes) for update in (left, right))
    if not (ours and theirs) or (ours, theirs) == (left.norm, right.norm) or abs(ours / theirs - 1) <= 2 * tolerance:
        return None
    if not (common := _common(left, right)) or _distance(common, left.norm / right.norm) > tolerance:
        return None
    norms = f"Its norm before clipping: {case.both(f'{ours:.4g}', f'{theirs:.4g}')}."
    return _finding(GRADIENT_SITE, _too_large(case, "gradient", ours / theirs, left.number), _AVERAGE_ONCE, norms)


def _gradient(part: Trained) -> str | None:
    return part.gradient


def _after(part: Trained) -> str:
    return part.after


def _finding(site: str, summary: str, fix: str, *evidence: str, confirmed: bool = True) -> Finding:
    return Finding(
        cause="gradient" if site == GRADIENT_SITE else "update",
        site=site,
        confidence="confirmed" if confirmed else "likely",
        summary=summary,
        fix=fix,
        evidence=evidence,
    )


def _of_gradient(
    case: Case,
    left: JobUpdate,
    right: JobUpdate,
    common: dict[str, tuple[Whole, Whole]],
    before: _Before,
    tolerance: float,
) -> Finding | None:
    scale = _scale(left.norm, right.norm)
    norms = f"Its norm: {case.both(f'{left.norm:.4g}', f'{right.norm:.4g}')}."
    uniform = before.equal if not common or scale in (0, math.inf) else _distance(common, scale) <= tolerance
    if uniform and abs(scale - 1) > tolerance:
        return _finding(
            GRADIENT_SITE,
            _too_large(case, "gradient", scale, left.number),
            f"{_AVERAGE_ONCE} Check the loss's scale and the gradient's clipping too.",
            norms,
            confirmed=bool(common),
        )
    apart = _far_apart(common, tolerance)
    if not (before.equal and common and (apart or _distance(common, 1) > tolerance)):
        return None
    summary = f"The gradients differ by about {_distance(common, 1):.0%} from update {left.number}, on equal forwards."
    if apart:
        summary += f" The furthest apart is {apart[0]}, by about {_distance({'': common[apart[0]]}, 1):.0%}."
    fix = "Compare the two losses: their advantages, old log-probs and KL terms, and which samples each update takes."
    if any(isinstance(row.event, Sharded) and row.record.grad for rows in case.rows for row in rows):
        fix = f"{_SUM_THE_SHARES} {fix}"
    return _finding(GRADIENT_SITE, summary, fix, norms, *[f"Also far apart: {listed(apart[1:])}."] * (len(apart) > 1))


def _far_apart(common: dict[str, tuple[Whole, Whole]], tolerance: float) -> list[str]:
    """A fault in one layer's backward pass is lost in the whole gradient. The furthest apart come first."""
    least = _SLIGHT * tolerance * math.hypot(*(weight.norm for weight, _ in common.values()))
    distances = {
        name: _distance({name: both}, 1) for name, both in common.items() if max(one.norm for one in both) > least
    }
    return sorted((name for name in distances if distances[name] > _ALONE * tolerance), key=lambda n: -distances[n])


def _of_update(case: Case, left: JobUpdate, right: JobUpdate, exact: bool, tolerance: float) -> Finding | None:
    """`exact` says that the gradients have equal bits, and so that the weights after the update do not."""
    scale = _scale(*(math.hypot(*(weight.change for weight in update.weights.values())) for update in (left, right)))
    if abs(scale - 1) > tolerance:
        summary = _too_large(case, "update", scale, left.number)
    elif exact:
        summary = f"The weights differ after update {left.number}, though its gradients have equal bits."
    else:
        return None
    fix = "Compare the optimizers: their learning rates and schedules, their state, and the master weights' dtype."
    return _finding(UPDATE_SITE, summary, fix, "The gradients agree.")


def _of_rounding(number: int, distance: float | None) -> Finding:
    size = "" if distance is None else f", by about {distance:.0e} of their size"
    return _finding(
        GRADIENT_SITE,
        f"The gradients differ slightly from update {number}{size}, on equal forwards.",
        "For equal bits, keep the accumulation, the ranks and the sharding the same, and make the backward pass "
        "deterministic with torch.use_deterministic_algorithms(True).",
        confirmed=False,
    )
