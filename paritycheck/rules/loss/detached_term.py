"""detached-term: the loss adds a term that has no graph, or leaves out passes that have one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from paritycheck.dump.opened import Event
from paritycheck.measure.case import Case
from paritycheck.measure.loss.passes import Turn, weights_of
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import LOSS_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.run.rows import rows_of

# Of the trainer's latents with grad, the share that may reach no backward pass, as in a batch that is skipped.
_MOST_UNUSED = 0.25
_KEEP_THE_GRAPH = "Compute the term outside no_grad(), from the policy's output with no detach() or item()."


def _varies(turns: Sequence[Turn]) -> bool:
    """An entropy bonus of a fixed std is a constant too, and is the same for every batch at one step."""
    values: dict[tuple, set[str]] = defaultdict(set)
    for turn in (turn for turn in turns if turn.backward.constant):
        values[tuple(sorted({row.timestep() for row in turn.rows}))].add(f"{turn.backward.constant:.2g}")
    return any(len(own) > 2 for own in values.values())


def _is_reference_unread(turns: Sequence[Turn]) -> bool:
    """Whether the constant is a distance from a reference, and no term with a graph is one."""
    level = [turn for turn in turns if turn.is_level]
    if any(term.size == 0 for turn in level for term in turn.backward.terms or ()):
        return False
    has_ratio_alone = all(turn.backward.ratios and not turn.backward.terms for turn in turns)
    if level:
        has_ratio = any(turn.backward.ratios for turn in turns)
        return (has_ratio_alone or not has_ratio) and not any(turn.backward.constant for turn in level)
    signs = {constant > 0 for turn in turns if (constant := turn.backward.constant)}
    return has_ratio_alone and len(signs) == 1 and _varies(turns)


def _terms(case: Case, job: Job) -> Iterator[Entry]:
    turns = case.training.turns[job]
    first = [turn for turn in turns if turn.backward.update == turns[0].backward.update]
    summary = "Only the distance from the reference has a gradient. The policy's own term has none."
    if not (first and all(map(_has_reference_term_alone, first))):
        yield from _constants(case, [turn for turn in turns if turn.backward.constant is not None])
    # A distance that is only slight may be a teacher's, unless the loss adds what is left of the policy's term.
    elif _varies(turns) or not any(term.size for turn in first for term in turn.backward.terms or ()):
        yield proven(RULE, LOSS_SITE, "policy", summary, _KEEP_THE_GRAPH)
    else:
        yield suspected(RULE, LOSS_SITE, "policy", summary, "the model is distilled from that pass", _KEEP_THE_GRAPH)


def _constants(case: Case, turns: Sequence[Turn]) -> Iterator[Entry]:
    if not any(turn.backward.constant for turn in turns):
        return
    largest = max(abs(turn.backward.constant or 0.0) for turn in turns)
    evidence = f"The part of the loss that has no graph reaches {largest:.3g}."
    with_reference = [turn for turn in turns if turn.references]
    if any(turn.backward.constant for turn in with_reference) and _is_reference_unread(with_reference):
        summary = (
            "The reference pass's term is added to the loss and sends no gradient, so nothing holds the policy back."
        )
        fix = f"Keep only the reference pass itself under no_grad(). {_KEEP_THE_GRAPH}"
        yield proven(RULE, LOSS_SITE, "reference", summary, fix, evidence)
    elif _varies(turns) and (not any(turn.backward.terms for turn in turns) or _lacks_ratio(case, turns)):
        summary = f"The loss adds a term that changes from batch to batch and sends no gradient. {evidence}"
        yield suspected(RULE, LOSS_SITE, "other", summary, "it is there to be logged", _KEEP_THE_GRAPH)


def _has_reference_term_alone(turn: Turn) -> bool:
    terms = () if turn.backward.ratios or not turn.references else turn.backward.terms or ()
    return bool(terms) and all(turn.is_nil(term, turn.gap) for term in terms)


def _lacks_ratio(case: Case, turns: Sequence[Turn]) -> bool:
    """The trainer replays the rollout's steps, as GRPO does, and its one term with a graph follows a reference pass."""
    lone = all(turn.references and not turn.backward.ratios and len(turn.backward.terms or ()) == 1 for turn in turns)
    return lone and case.is_training and bool(case.judgement.matching.pairs)


def _unused(case: Case, job: Job) -> Iterator[Entry]:
    turns = case.training.turns[job]
    if any(backward.obstacle for backward in job.backwards):
        return
    # A branch of guidance may be detached, and a later backward pass may train an earlier call.
    reached = {(row.key, row.timestep()) for turn in turns for row in turn.rows}
    left = [
        {(row.key, row.timestep()) for row in rows_of(call for call in turn.beside if _is_policy(call, turn))} - reached
        for turn in turns
    ]
    unused = set().union(*left)
    if len(unused) > _MOST_UNUSED * (len(unused) + len(reached)) and sum(map(bool, left)) > len(left) / 2:
        summary = f"{len(unused)} of {len(unused) + len(reached)} latents ran with grad, and reached no backward pass."
        fix = "Add each step's loss to the total, or call backward() inside the loop."
        yield suspected(RULE, LOSS_SITE, "unused", summary, "those passes only lack a no_grad()", fix)


def _is_policy(call: Event, turn: Turn) -> bool:
    return call.record.grad and weights_of(call) == weights_of(turn.trained[0])


RULE = Rule(
    id="detached-term",
    needs="training",
    title="A term of the loss sends no gradient.",
    evidence="The terms that have a graph are computed again from what autograd saved, and what the loss has beyond "
    "their sum has none. That part is a reference's KL term if the trainer ran a reference pass that no other term "
    "reads, and it is zero just while the reference gives the policy's output; or, where that never happens, if it has "
    "one sign and changes from batch to batch. A term below the last bit of the loss cannot be seen. Other such parts "
    f"get a warning, and so do passes with grad if over {_MOST_UNUSED:.0%} of them reach no backward pass.",
    healthy="A KL that is only logged, or is taken from the reward, passes. So do a sum that starts from zero, a "
    "constant entropy, and a straight-through estimator.",
    fix="Keep only the reference pass under `no_grad()`, and compute each term from the policy's output as it is.",
    checks=(for_each_job(_terms), for_each_job(_unused)),
    rank=30,
)
