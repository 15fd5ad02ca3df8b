"""What a result says in words: its coverage, its notes, and why it failed or could not be reached."""

import shlex
from collections.abc import Sequence

from paritycheck.comparator.judging.steps import DRAWN, NEXT, StepPair
from paritycheck.comparator.judging.tally import Group
from paritycheck.comparator.matching.assembly import Assembled
from paritycheck.comparator.matching.plan import is_engine
from paritycheck.comparator.pairing.partners import Judgement, Run
from paritycheck.comparator.pairing.samples import Step
from paritycheck.comparator.pairing.sides import Sides
from paritycheck.comparator.sharding.ranks import Sharded
from paritycheck.dump.reader import Dump
from paritycheck.dump.schema import RECIPE_FILE
from paritycheck.dump.sites import OUTPUT
from paritycheck.families.registry import family_of
from paritycheck.result import Coverage


def why_empty(dump: Dump, sides: Sides) -> str:
    cause = "only warm-up calls were captured" if sides.warm_up_rows else "no call of a DiT was captured"
    gaps = "".join(f" {gap}." for gap in dump.gaps)
    return f"{dump.path}: {cause}.{gaps} `paritycheck show {shlex.quote(str(dump.path))}` lists what was seen."


def why_nothing_was_judged(judgement: Judgement, training: bool) -> str:
    if not training:
        return "No row of one run has a partner in the other. They are unrelated, or start from other seeds"
    if judgement.off_policy or judgement.in_doubt:
        return "No paired train row is known to be on-policy: an optimizer step lies between each and its rollout"
    if any(match.candidates for _, match in judgement.unpaired):
        return (
            "No row paired: the train rows have the rollout's latents, "
            "but the cond of none of its rows. Replay its cond"
        )
    if judgement.unpaired:
        return (
            f"None of the {len(judgement.unpaired)} train rows has a rollout row's latent. "
            "Either the dumps are unrelated, or the "
            "trainer noises its latents afresh, as NFT does. "
            "Then no row can have a partner: compare two runs of the trainer"
        )
    if judgement.left_out:
        return "A row filter or the byte budget left out every train row's partner. Raise them, equally on both sides"
    return "No train row is the policy's: no model was called with grad, or held by an optimizer, with its adapter on"


def capture_command(dumps: Sequence[Dump]) -> str:
    """The commands that capture the same run with every value."""
    commands = []
    for dump in sorted(dumps, key=lambda dump: min(folder.process.started for folder in dump.folders)):
        first = min(dump.folders, key=lambda folder: folder.process.started)
        recipe = dump.path / RECIPE_FILE
        words = [str(recipe)] if recipe.is_file() else dump.command or ["--", *first.process.command]
        commands.append(["paritycheck", "dump", "--values", "all", *words])
    return " && ".join(dict.fromkeys(map(shlex.join, commands)))


def capture_notes(dumps: Sequence[Dump], split: Sequence[Sides]) -> tuple[str, ...]:
    folders = [folder for dump in dumps for folder in dump.folders]
    notes = [note for folder in folders for note in folder.notes]
    if inferred := sum(sides.inferred_calls for sides in split):
        notes.append(
            f"The rollout side was inferred: {inferred} calls without "
            "grad in the trainer's process sample trajectories."
        )
    if capped := sum(folder.capped for folder in folders):
        notes.append(f"The byte budget ended the capture of {capped} processes early. Later calls were not seen.")
    if (fraction := min(folder.process.row_fraction for folder in folders)) < 1:
        notes.append(f"A row filter kept {fraction:.3g} of the rows.")
    if patterns := sorted({pattern for folder in folders for pattern in folder.process.site_filter}):
        notes.append(f"A site filter kept the boundary and {', '.join(patterns)}.")
    return tuple(dict.fromkeys(notes))


def judging_notes(sides: tuple[str, str], groups: Sequence[Group], steps: Sequence[Step]) -> tuple[str, ...]:
    notes = []
    pairs = [group.pairs[0] for group in groups]
    for side, rows in zip(sides, ([pair.left for pair in pairs], [pair.right for pair in pairs]), strict=True):
        if any(row.record.compiled for row in rows):
            notes.append(
                f"The {side} DiT is compiled: its inputs and output were compared, and nothing inside it could be seen."
            )
        if ranks := max(
            len(r.event.grid) * len(r.event.grid[0]) if isinstance(r.event, Assembled) else 0 for r in rows
        ):
            notes.append(
                f"The {side} calls were put together from {ranks} ranks, and their replicas checked against each other."
            )
    left, right = pairs[0].left.event.layout, pairs[0].right.event.layout
    if is_engine(left) != is_engine(right) and not (family_of(left.model) or family_of(right.model)):
        notes.append(
            f"No family describes {left.model.rpartition('.')[2]}: "
            "sites were matched by names, weights and equal digests."
        )
    stored = [(step.site(NEXT), step.site(DRAWN)) for step in steps]
    if sides[0] == "train" and any(a and b and a.digest != b.digest for a, b in stored):
        notes.append("The engine rounds each next latent after scoring it, so even a perfect run has a log-prob gap.")
    return tuple(notes)


def coverage(groups: Sequence[Group], step_pairs: Sequence[StepPair]) -> Coverage:
    plans = {group.plan: group.pairs[0] for group in groups}
    events = [row.event for pair in plans.values() for row in (pair.left, pair.right)]
    sharded = dict.fromkeys(site for event in events if isinstance(event, Assembled) for site in event.unjoined)
    left, right = (
        tuple(dict.fromkeys(s for plan in plans for s in plan.one_sided[i] if s not in sharded)) for i in (0, 1)
    )
    return Coverage(
        one_sided=(left, right),
        incomparable=tuple(dict.fromkeys(site for plan in plans for site in plan.incomparable)),
        sharded=tuple(sharded),
        step_observed=any(pair.compared for pair in step_pairs),
    )


def failures(sides: tuple[str, str], judgement: Judgement, runs: Sequence[tuple[Run, Run]]) -> tuple[str, ...]:
    counts = len(judgement.unpaired), len(judgement.unpaired_right)
    reasons = [f"{count} {side} rows have no partner" for side, count in zip(sides, counts, strict=True) if count]
    if judgement.missing_branches:
        reasons.append(f"{len(judgement.missing_branches)} judged rows lack a CFG branch that the rollout ran")
    events = [row.event for pair in judgement.pairs for row in (pair.left, pair.right)]
    events += [event for both in runs for run in both for event in run.events]
    if sites := [site for event in events if isinstance(event, Assembled | Sharded) for site in event.disagreeing]:
        reasons.append(f"Ranks that should hold the same tensor disagree, first at {sites[0]}")
    return tuple(reasons)


def output_doubts(groups: Sequence[Group]) -> tuple[str, ...]:
    unseen = sum(len(group.pairs) for group in groups if OUTPUT not in group.plan.sites)
    return (f"The DiT's output could not be compared in {unseen} rows",) if unseen else ()
