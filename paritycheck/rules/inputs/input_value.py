"""input-value: an input is another tensor altogether, or a row has no partner."""

from collections.abc import Sequence

from paritycheck.dump.sites import input_name, is_timestep
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.modules.symptoms import (
    AmbiguousRows,
    Symptom,
    UnequalInput,
    UnpairedRows,
)
from paritycheck.measure.modules.views import View
from paritycheck.numerics.casts import relative_distance
from paritycheck.pairing.index import Match
from paritycheck.result import Finding
from paritycheck.rules.inputs.mixed_rows import MIXED_UP
from paritycheck.run.rows import DumpRow


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case UnequalInput(view, index):
            return _other_tensor(case, view, index)
        case AmbiguousRows(rows):
            return _ambiguous(case, rows)
        case UnpairedRows(side, rows):
            return _unpaired(case, side, rows)
    return None


def _other_tensor(case: Case, view: View, index: int) -> Finding:
    site, (ours, theirs) = view.plan.sites[index], view.plan.tensors(view.pair, index)
    values = view.plan.values(view.pair, index)
    if ours.shape != theirs.shape:
        summary = f"The shapes differ: {case.both(list(ours.shape), list(theirs.shape))}."
    elif values is None:
        summary = "The digests differ, and the values were not kept."
    else:
        summary = (
            f"{case.show(*values)}. No cast explains it; the relative distance is {relative_distance(*values):.2g}."
        )
    if is_timestep(site):
        fix = f"Pass the {case.who[0]}'s DiT the timestep that the {case.who[1]} used, and do not compute it again."
    elif case.is_training:
        fix = (
            f"Pass the trainer's DiT the same {input_name(site)} that the rollout's DiT got. If the trainer has to "
            "make its own, give it the rollout's encoder and precision."
        )
    else:
        fix = "Make this input alike in both runs. For a prompt, check the tokenizer, the text encoder and its dtype."
    return Finding(
        cause="input-value",
        site=site,
        confidence="confirmed",
        summary=summary,
        fix=fix,
        evidence=size_of(*values) if values else (),
    )


def _ambiguous(case: Case, unpaired: Sequence[tuple[DumpRow, Match]]) -> Finding:
    row, match = unpaired[0]
    ours, theirs = row.input_digests(), [candidate.input_digests() for candidate in match.candidates]
    strange = [site for site in list(ours)[1:] if all(other.get(site, ours[site]) != ours[site] for other in theirs)]
    # With no input that is strange in itself, the inputs come from different rows.
    varied = [site for site in ours if len({other.get(site) for other in theirs}) > 1]
    site = (strange or varied or list(ours))[0]
    borrowed = (site, ours[site]) in case.right_inputs
    summary = (
        f"{len(unpaired)} {case.sides[0]} rows have the latent of {len(theirs)} "
        f"{case.sides[1]} rows, and the other inputs of "
        "none. No partner was guessed."
    )
    return Finding(
        cause="input-value",
        site=site,
        confidence="confirmed",
        summary=summary + (" This input is, bit for bit, another row's: rows are mixed up." if borrowed else ""),
        fix=MIXED_UP if borrowed else f"Give the DiT the prompt's embeddings that the {case.who[1]} used.",
        evidence=(_where(row),),
    )


def _unpaired(case: Case, side: int, rows: Sequence[DumpRow]) -> Finding:
    return Finding(
        cause="input-value",
        site=rows[0].event.layout.slots[0].site,
        confidence="likely",
        summary=f"{len(rows)} {case.sides[side]} rows have no {case.sides[1 - side]} row with their latent.",
        fix=(
            f"Check that every {case.sides[1 - side]} process was captured, "
            "and that the latents are passed on unchanged."
            + (' If this pass replays no rollout, put it inside `with paritycheck.label("ignore")`.' * case.is_training)
        ),
        evidence=(_where(rows[0]),),
    )


def _where(row: DumpRow) -> str:
    return f"The first is row {row.position} of record {row.record.seq} in {row.event.folder.path.name}."
