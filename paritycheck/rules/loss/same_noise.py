"""same-noise: the rollout draws the same noise again, in other rounds, steps or samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.measure.case import Case
from paritycheck.measure.loss.noise import Noise, noises_of, repeats, rounds_of
from paritycheck.result.entry import Entry, note
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import proven, suspected
from paritycheck.run.rows import DumpRow
from paritycheck.run.timesteps import level_of

_SITE = "noise"
# Fewer samples of a step may have been trained just because they share a seed.
_FEWEST_SHARING = 4
_BY_ROUND = "Seed the generator once, or from the round and the sample. Look for a fixed seed in each request."


def _by_step(rollout: Sequence[DumpRow]) -> list[list[DumpRow]]:
    found: dict[tuple, list[DumpRow]] = defaultdict(list)
    for row in rollout:
        found[row.timestep()].append(row)
    return sorted(found.values(), key=lambda rows: -(level_of(rows[0]) or 0.0))


def _starts(case: Case, first_step: Sequence[DumpRow]) -> Iterator[Entry]:
    """An evaluation repeats its starts too, but beside fresh ones, or after the last training."""
    round_of, rounds = rounds_of(case.rows[0]), defaultdict(list)
    last = max((round_of(row) for row in case.rows[0] if row.record.grad), default=0)
    for row in (row for row in first_step if round_of(row) <= last):
        rounds[round_of(row)].append(row)
    starts: set[int] = set()
    pairs: set[tuple] = set()
    reused = 0
    for _, rows in sorted(rounds.items()):
        keys, own = {row.key for row in rows}, {(row.key, row.cond()) for row in rows}
        if starts and not keys <= starts:
            return
        reused += bool(starts and own - pairs)
        starts, pairs = starts | keys, pairs | own
    # A learned prompt is another tensor in every round.
    if reused and not any(row.record.learned for row in case.rows[0]):
        summary = (
            f"All {len(rounds)} rounds start from the same noise, whatever the prompt. The policy is trained on "
            f"{len(starts)} of all possible starts."
        )
        yield proven(RULE, _SITE, "rounds", summary, _BY_ROUND)


def _steps(noises: Sequence[Noise]) -> Iterator[Entry]:
    # A sample that is trained again, on weights that did not move, was drawn only once.
    both = [(a, b) for a, b in repeats(noises) if a.pair.right is not b.pair.right]

    def share(found: Sequence[tuple[Noise, Noise]]) -> str:
        return f"{len({each for pair in found for each in pair})} of {len(noises)} trained steps"

    if starts := [(noise, noise) for noise in noises if noise.is_the_latent]:
        summary = f"A step adds the very noise that its latent is made of, in {share(starts)}."
        yield proven(RULE, _SITE, "steps", summary, "Draw the start and every step's noise from one running generator.")
    elif steps := [(a, b) for a, b in both if a.step != b.step and a.round == b.round]:
        summary = f"Different steps add the same noise, in {share(steps)}. The log-probs take it to be independent."
        yield proven(RULE, _SITE, "steps", summary, "Make the generator once, outside the loop over the steps.")
    elif rounds := [(a, b) for a, b in both if a.round != b.round]:
        summary = f"Rounds repeat the noise of earlier rounds, in {share(rounds)}, so they explore nothing new."
        yield proven(RULE, _SITE, "rounds", summary, _BY_ROUND)
    elif samples := [(a, b) for a, b in both if a.latent != b.latent or a.prompt != b.prompt]:
        summary = f"Samples of one round get the same noise at a step, in {share(samples)}."
        if _is_narrowing(samples, noises):
            fix = "Seed each sample and each rank apart."
            yield suspected(RULE, _SITE, "samples", summary, "they are meant to share it, to compare their starts", fix)
        else:
            yield note(RULE.id, f"{summary} They have different prompts.", "loss")


def _is_narrowing(samples: Sequence[tuple[Noise, Noise]], noises: Sequence[Noise]) -> bool:
    """A single round that gives each prompt the same list of seeds still has all of each group's variety."""
    sharing: dict[Noise, set[tuple]] = defaultdict(set)
    for first, other in samples:
        sharing[first] |= {(first.prompt, first.latent), (other.prompt, other.latent)}
    drawn = Counter((noise.round, noise.step) for noise in noises)
    uses = Counter(first for first, _ in samples)
    in_a_group = any(len(own) > len(dict(own)) for own in sharing.values())
    by_all = any(uses[first] + 1 == drawn[first.round, first.step] >= _FEWEST_SHARING for first in sharing)
    return in_a_group or by_all or len({first.round for first in sharing}) > 1


def _copies(case: Case, noises: Sequence[Noise], last_step: Sequence[DumpRow]) -> Iterator[Entry]:
    """Samples that share their start, their prompt and all their noise."""
    groups: dict[object, list[Noise]] = defaultdict(list)
    for noise in noises:
        groups[noise.latent, noise.prompt, noise.step, noise.round, noise.rank].append(noise)
    if case.noised is None:
        each = [len(own) > 1 and own[0].copies > 1 and all(map(own[0].equals, own)) for own in groups.values()]
    else:
        # A solver that draws no noise, as NFT's, has only its starts to tell its samples apart.
        round_of = rounds_of(case.rows[0])
        ends = Counter((row.event.folder, round_of(row), row.latent_digest, row.cond()) for row in last_step)
        each = [count > 1 for count in ends.values()]
    if each and all(each):
        summary = "The samples of each group are one trajectory, drawn several times, so their rewards cannot differ."
        yield proven(RULE, _SITE, "copies", summary, "Give each sample of a group its own seed.")


def _check(case: Case) -> Iterator[Entry]:
    if not case.is_training:
        return
    noises = noises_of(case.judgement, case.training.samples)
    steps = _by_step(case.rows[1]) or [[]]
    # A wrong pairing or a wrong step can make two residuals alike.
    of_steps = (*_copies(case, noises, steps[-1]), *_steps(noises))
    found = [*_starts(case, steps[0]), *(replace(entry, is_consequence=True) for entry in of_steps)]
    yield from found[:1]


RULE = Rule(
    id="same-noise",
    needs="training",
    title="The rollout draws the same noise again, in other rounds, steps or samples.",
    evidence="A step's noise is the residual of the trainer's log-prob, or comes from the rollout's recorded step, so "
    "only trained, on-policy steps count. It is a fault when two rounds or two steps have the same noise, when a group "
    "is one trajectory, and when no later round has a new start although it has new prompts. Samples of one round that "
    "share a step's noise get a warning.",
    healthy="One start for a group, a batch or a prompt passes, and so does a fixed seed for evaluation.",
    fix="Seed the generator once, or from the round, the rank and the sample.",
    checks=(_check,),
    rank=12,
)
