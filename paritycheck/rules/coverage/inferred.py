"""inferred: what was inferred about a run, and what the capture could not see."""

from collections.abc import Iterator, Sequence

from paritycheck.dump.opened import Dump
from paritycheck.dump.sites import DRAWN, NEXT
from paritycheck.measure.case import Case
from paritycheck.pairing.implementations import differ, families_on
from paritycheck.pairing.samples import Step
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.pairing.sites.groups import Group
from paritycheck.result.entry import Entry, note
from paritycheck.rules.rule import Rule
from paritycheck.run.sides import Sides
from paritycheck.run.updates import updates_by_hand
from paritycheck.words import listed


def _check(case: Case) -> Iterator[Entry]:
    matching = case.judgement.matching
    texts = _capture_notes(case.run.dumps, case.run.split)
    if matching.pairs:
        texts += _judging_notes(case.sides, matching.groups, matching.pairing.steps[1])
        texts += tuple(_conventions(case))
    return (note(RULE.id, text) for text in texts)


def _conventions(case: Case) -> Iterator[str]:
    matching = case.judgement.matching
    if matching.met:
        yield (
            f"The sides give {listed(matching.met)} in other forms. It counts as equal in the rows where the modules "
            "that take it are bit-exact."
        )
    if negated := matching.pairs[0].right.view.negated:
        yield f"The two implementations give {listed(negated)} opposite signs, so the {case.who[1]}'s was negated."


def _capture_notes(dumps: Sequence[Dump], split: Sequence[Sides]) -> tuple[str, ...]:
    folders = [folder for dump in dumps for folder in dump.folders]
    notes = [note for folder in folders for note in folder.notes]
    if inferred := sum(sides.inferred_calls for sides in split):
        notes.append(
            f"The rollout side was inferred: {inferred} calls without grad go down the timesteps, and make new latents."
        )
    models = {(e.folder, e.record.instance) for sides in split for e in sides.events["train"] if e.record.grad}
    stepped = {folder for folder in folders if any(event.record.kind == "update" for event in folder.events)}
    if by_hand := max((len(updates_by_hand(*model)) for model in models if model[0] not in stepped), default=0):
        notes.append(f"No optimizer was seen, so {by_hand} changes of the trainer's weights were taken for updates.")
    if (fraction := min(folder.process.row_fraction for folder in folders)) < 1:
        notes.append(f"A row filter kept {fraction:.3g} of the rows.")
    if patterns := sorted({pattern for folder in folders for pattern in folder.process.site_filter}):
        notes.append(f"A site filter kept the boundary and {', '.join(patterns)}.")
    return tuple(dict.fromkeys(notes))


def _judging_notes(sides: tuple[str, str], groups: Sequence[Group], steps: Sequence[Step]) -> tuple[str, ...]:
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
    if differ(left, right) and not families_on(left, right):
        notes.append(
            f"No family describes {left.model.rpartition('.')[2]}: "
            "sites were matched by names, weights and equal digests."
        )
    stored = [(step.site(NEXT), step.site(DRAWN)) for step in steps]
    if sides[0] == "train" and any(a and b and a.digest != b.digest for a, b in stored):
        notes.append("The engine rounds each next latent after scoring it, so even a perfect run has a log-prob gap.")
    return tuple(notes)


RULE = Rule(
    id="inferred",
    effect="note",
    title="Something about the run was inferred, or could not be seen.",
    evidence="The report says when it inferred which pass is the rollout, took a change of the weights for an "
    "update, joined ranks, or saw only the inputs and the output of a compiled model.",
    checks=(_check,),
    rank=100,
)
