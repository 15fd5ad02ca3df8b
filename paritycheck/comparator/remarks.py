"""What a result says in words: its coverage, its notes, and why it failed or could not be reached."""

from collections.abc import Sequence

from paritycheck.comparator.matching.assembly import Assembled
from paritycheck.comparator.matching.groups import Group
from paritycheck.comparator.matching.plan import is_engine
from paritycheck.comparator.pairing.samples import Step
from paritycheck.comparator.pairing.sides import Sides
from paritycheck.comparator.pairing.steps import StepPair
from paritycheck.dump.reader import Dump
from paritycheck.dump.sites import DRAWN, NEXT
from paritycheck.families.registry import family_of
from paritycheck.result import Coverage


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
