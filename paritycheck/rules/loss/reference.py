"""reference: a reference pass has the policy's weights, or not its inputs, or its term has the wrong sign."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from paritycheck.dump.loss import Term
from paritycheck.dump.schema import Record
from paritycheck.measure.case import Case
from paritycheck.measure.limits import within_rounding
from paritycheck.measure.loss.passes import Turn, weights_of
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import LOSS_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.run.rows import DumpRow
from paritycheck.words import counted, listed

_SAME_INPUTS = "Call the reference with the very arguments of the policy's pass."


def _after_moving(turns: Sequence[Turn]) -> list[Turn]:
    """Those on weights that an update has changed. A capture may begin after the first update."""
    first: dict[tuple[int, int], Record] = {}
    found = []
    for turn in turns:
        now = turn.trained[0].record
        start = first.setdefault((turn.trained[0].folder.process.rank, now.instance), now)
        if now.weights and (start.optimizer_steps or now.weights != start.weights):
            found.append(turn)
    return found


def _is_twin(turn: Turn, weights: tuple) -> bool:
    """Whether a pass ran on the policy's own weights."""
    return weights[2] == turn.trained[0].record.weights and weights[1] != ()


def _twins(turn: Turn) -> dict[tuple, float]:
    return {weights: gap for weights, gap in turn.gaps.items() if _is_twin(turn, weights)}


def _nil_term(turn: Turn, gap: float) -> Term | None:
    return next((term for term in turn.backward.terms or () if term.sign and turn.is_nil(term, gap)), None)


def _is_policy(case: Case, job: Job) -> Iterator[Entry]:
    turns = [turn for turn in _after_moving(case.training.turns[job]) if turn.backward.terms]
    # Beside a true reference, a slight term may be a policy that has hardly moved.
    # The records are asked first, since the gaps read every pass's output.
    has_other = any(
        not _is_twin(turn, weights_of(row.event)) for turn in case.training.turns[job] for row in turn.references
    ) or any(not _is_twin(turn, weights) for turn in turns for weights in turn.gaps)
    nil = [_nil_term(turn, 0.0 if has_other else max(_twins(turn).values(), default=0.0)) for turn in turns]
    if not turns or None in nil:
        return
    how = "zero but for rounding" if any(term.size for term in nil if term) else "exactly zero"
    summary = f"A term of the loss is {how} in all {counted(len(turns), 'pass', 'passes')} after the policy moved"
    fix = "Run the reference with the adapter off, or on a frozen deep copy of the first weights."
    twins = [*map(_twins, turns)]
    is_itself = all(weights_of(turn.trained[0]) in own for turn, own in zip(turns, twins, strict=True))
    # NFT's old policy may be given the policy's weights after every update.
    if is_itself or (all(twins) and all(turn.backward.ratios for turn in turns)):
        summary += ": its reference pass runs on the policy's own weights."
        yield proven(RULE, LOSS_SITE, "is-policy", summary, fix)
    elif not all(any(w[1] == () and not gap for w, gap in turn.gaps.items()) for turn in turns):
        healthy = "it measures from the old policy, and each round has one update"
        yield suspected(RULE, LOSS_SITE, "is-policy", f"{summary}.", healthy, fix)


def _differing(ours: DumpRow, theirs: DumpRow) -> list[str]:
    """The inputs that differ by more than a cast, as to the dtype of a frozen copy."""
    found, other = [], theirs.input_digests()
    for site, digest in ours.input_digests().items():
        if other.get(site, digest) == digest or site in ours.record.learned:
            continue
        left, right = ours.values(site), theirs.values(site)
        if left is not None and right is not None and not within_rounding(left, right, "bfloat16"):
            found.append(site)
    return found


def _inputs(case: Case, job: Job) -> Iterator[Entry]:
    turns = [turn for turn in case.training.turns[job] if turn.backward.terms and turn.references]
    lacking = shared = 0
    for turn in turns:
        alike: dict[int, tuple[list[DumpRow], dict[tuple, list[DumpRow]]]] = defaultdict(
            lambda: ([], defaultdict(list))
        )
        for row in turn.rows:
            alike[row.key][0].append(row)
        for row in turn.references:
            alike[row.key][1][weights_of(row.event)].append(row)
        for ours, theirs in ((ours, theirs) for ours, passes in alike.values() for theirs in passes.values() if ours):
            shared += 1
            alone = [row for row in ours if all(_differing(row, other) for other in theirs)]
            stray = [other for other in theirs if all(_differing(row, other) for row in ours)] if alone else []
            if stray and not _is_trained_elsewhere(stray[0], case.training.turns[job]):
                sites = min((_differing(row, stray[0]) for row in alone), key=len)
                summary = f"A reference or old pass has the policy's latent, and another {listed(sites)}."
                yield proven(
                    RULE, sites[0], "inputs", f"{summary} Its term measures that, and not the weights.", _SAME_INPUTS
                )
                return
            lacking += bool(alone and not stray)
    every = case.training.turns[job]
    beside, scored, calls = (
        {t.trained[0] for t in own} for own in (turns, (t for t in every if t.backward.ratios), every)
    )
    if not shared and beside == scored == calls and len(calls) > len(job.updates):
        summary = "Each loss has a reference pass beside it, and that pass never has the policy's latents."
        yield proven(RULE, LOSS_SITE, "inputs", summary, _SAME_INPUTS)
    elif lacking > shared / 2:
        summary = "The reference pass leaves out a branch of guidance that the policy's pass has."
        # Where both passes give the same outputs, a term that compares like with like is zero.
        level = [turn for turn in turns if turn.is_level]
        zero = [any(term.size == 0 for term in turn.backward.terms or ()) for turn in level]
        if level and not any(zero) and all(term.square for turn in level for term in turn.backward.terms or ()):
            yield proven(RULE, LOSS_SITE, "branch", f"{summary} Its term is not zero on equal outputs.", _SAME_INPUTS)
        elif not any(zero):
            healthy_if = "its term compares the other branch alone"
            yield suspected(RULE, LOSS_SITE, "branch", summary, healthy_if, _SAME_INPUTS)


def _is_trained_elsewhere(row: DumpRow, turns: Sequence[Turn]) -> bool:
    """References may be computed ahead for later batches, and samples of several prompts may share their start."""
    return any(own.key == row.key and not _differing(own, row) for turn in turns for own in turn.rows)


def _sign(case: Case, job: Job) -> Iterator[Entry]:
    turns = [turn for turn in case.training.turns[job] if turn.backward.ratios and turn.backward.terms]
    maximizes = any(step.optimizer.maximizes for update in job.updates for step in update.every_step)
    terms = [term for turn in turns for term in turn.backward.terms or ()]
    wrong = all(term.square and term.sign == (1 if maximizes else -1) for term in terms)
    if not (terms and wrong):
        return
    # A log-prob is a square with a negative weight too, but only a distance vanishes where the two passes agree.
    least = min(turn.gap for turn in turns)
    nearest = [turn for turn in turns if turn.gap == least]
    if all(turn.is_nil(term, least) for turn in nearest for term in turn.backward.terms or ()) and least < math.inf:
        summary = "The loss subtracts the distance from the reference, so it drives the policy away from it."
        yield proven(RULE, LOSS_SITE, "sign", summary, "Add the KL term to the loss, with a positive coefficient.")


RULE = Rule(
    id="reference",
    needs="training",
    title="A reference pass has the policy's own weights or other inputs, or its term has the wrong sign.",
    evidence="A reference or old pass is one without grad, between the last backward pass and this one. It is the "
    "policy itself if it has the policy's weights, and a term is zero in every pass after those have changed. Where "
    "the two passes run on other kernels, that means no larger than the distance of their outputs explains. "
    "Its inputs may differ from the policy's by a cast. It may lack a CFG branch only if its term is zero while "
    "it gives the policy's outputs. A term that stays zero with no such pass beside it gets a warning.",
    healthy="The term is rightly zero until the first update, and while a small adapter rounds away. A reference "
    "with guidance beside a policy without it passes, and so do references that are computed ahead.",
    fix="Call the reference with the policy's arguments, with the adapter off or on a frozen deep copy.",
    checks=(for_each_job(_is_policy), for_each_job(_inputs), for_each_job(_sign)),
    rank=35,
)
