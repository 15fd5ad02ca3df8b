"""input-value: an input is another tensor altogether, or a row has no partner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paritycheck.dump.sites import input_name
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.symptoms import (
    Symptom,
    UnequalInput,
)
from paritycheck.numerics.casts import overlap, relative_distance
from paritycheck.pairing.index import Match
from paritycheck.result import Finding
from paritycheck.result.entry import BEFORE_THE_DIT, Entry
from paritycheck.rules.inputs.input_cast import fix_where_taken
from paritycheck.rules.inputs.source import other_source
from paritycheck.rules.inputs.token_order import reordered_latent
from paritycheck.rules.rule import ONLY_SAYS_THAT_VALUES_DIFFER, Rule
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import DumpRow, time_of

MIXED_UP = "Keep each sample's latents, timestep and prompt together when rows are shuffled, split or gathered."


def _mixed_up(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalInput):
        return None
    view, index = symptom.view, symptom.index
    site, (ours, _) = view.plan.sites[index], view.plan.tensors(view.pair, index)
    if (site, ours.digest) not in case.right_inputs:
        return None
    is_timestep = view.pair.left.view.is_timestep(site)
    whose = "step: the step index is off" if is_timestep else "row: rows are mixed up"
    summary = f"The {case.who[0]}'s value is, bit for bit, that of another {case.sides[1]} {whose}."
    fix = f"Give each latent the timestep of its own step. {MIXED_UP}" if is_timestep else MIXED_UP
    return Finding(cause="input-value", site=site, confidence="confirmed", summary=summary, fix=fix)


def _is_nan(row: DumpRow) -> bool:
    return bool(np.isnan(row.sketch).all())


def _lone_rows(case: Case) -> Iterator[Entry]:
    partners, rows = case.judgement.matching.pairing.partners, case.judgement.rows
    unpaired = [(row, match) for row, match in partners.unpaired if rows[row] is Disposition.UNPAIRED]
    # The rollout's NaN cannot be the source of one that the trainer had before.
    unpaired = [
        (row, Match() if _is_nan(row) and all(time_of(one) > time_of(row) for one in match.candidates) else match)
        for row, match in unpaired
    ]
    if ambiguous := [(row, match) for row, match in unpaired if match.candidates]:
        finding = replace(_ambiguous(case, ambiguous), reaches_output=True)
        entry = case.row_fault(Disposition.UNPAIRED, finding, BEFORE_THE_DIT, case.sides[0])
        # Once a NaN has reached the weights, every later latent is NaN, and all of them look alike.
        yield replace(entry, is_consequence=all(_is_nan(row) for row, _ in ambiguous))
    right = [row for row in partners.unpaired_right if rows[row] is Disposition.UNPAIRED]
    for side, lone in enumerate(([row for row, match in unpaired if not match.candidates], right)):
        if lone:
            finding = (None if side else reordered_latent(case, lone[0])) or _unpaired(case, side, lone)
            entry = case.row_fault(Disposition.UNPAIRED, finding, math.inf, case.sides[side])
            yield replace(entry, finding=None) if case.have_parted else entry


def _other_tensor(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalInput):
        return None
    view, index = symptom.view, symptom.index
    site, (ours, theirs) = view.plan.sites[index], view.plan.tensors(view.pair, index)
    values = view.plan.values(view.pair, index)
    if ours.shape != theirs.shape:
        summary = f"The shapes differ: {case.both(list(ours.shape), list(theirs.shape))}."
        if values and values[0].ndim == values[1].ndim and (apart := relative_distance(*overlap(*values)[:2])) > 0:
            summary += f" So do the values where they overlap, by a relative distance of {apart:.2g}."
    elif values is None:
        summary = "The digests differ, and the values were not kept."
    else:
        summary = (
            f"{case.show(*values)}. No cast explains it; the relative distance is {relative_distance(*values):.2g}."
        )
    if index in view.plan.taken:
        summary = f"As {view.plan.taken[index][0]} receives it: {summary}"
        fix = fix_where_taken(case, view, index)
        if values and relative_distance(*values) > rounding_level("bfloat16"):
            fix = "Give both sides the same schedule of timesteps, each in its own model's unit."
    elif view.pair.left.view.is_timestep(site):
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
    # A timestep in another unit is always strange.
    site = min(strange or varied or list(ours), key=row.view.is_timestep)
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
        summary=f"{len(rows)} {case.sides[side]} rows have no {case.sides[1 - side]} row with their latent."
        + " The first one's is NaN." * _is_nan(rows[0]),
        fix=(
            f"Check that every {case.sides[1 - side]} process was captured, "
            "and that the latents are passed on unchanged."
            + (' If this pass replays no rollout, put it inside `with paritycheck.label("ignore")`.' * case.is_training)
        ),
        evidence=(_where(rows[0]),),
    )


def _where(row: DumpRow) -> str:
    return f"The first is row {row.position} of record {row.record.seq} in {row.event.folder.path.name}."


RULE = Rule(
    id="input-value",
    title="An input differs and no cast explains it, or a trained row has no partner.",
    evidence="The input is another tensor altogether, or it is another sample's or another step's bit for bit. A "
    "row with grad is also a fault when no rollout row has its latent, or when several do and none has "
    "its other inputs. For an editing model, the finding says when only the source's tokens differ or are missing.",
    healthy="A pass without grad on inputs that no rollout had, such as a validation, is excused. Put any other "
    'pass that replays no rollout inside `paritycheck.label("ignore")`.',
    fix="Train on what the rollout returned, and keep each sample's tensors together when you shuffle them.",
    checks=(_lone_rows,),
    explains={15: other_source, 30: _mixed_up, 90: _other_tensor},
    unacceptable=ONLY_SAYS_THAT_VALUES_DIFFER,
)
