"""Decide what is compared with what: a trainer with its rollout, or two runs."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from paritycheck.dump.engines import silent_engines
from paritycheck.dump.opened import Event
from paritycheck.errors import InputError
from paritycheck.pairing.nft.alone import trainer_alone
from paritycheck.run.rows import rows_of
from paritycheck.run.sides import Sides


@dataclass(frozen=True)
class Task:
    sides: tuple[str, str]
    # Events to compare, left with right. Two paired runs give two such pairs: the rollouts, and the trainers.
    events: list[tuple[list[Event], list[Event]]]


def plan_task(split: Sequence[Sides]) -> Task:
    for sides in split:
        if not sides.present:
            cause = "only warm-up or ignored calls were captured" if sides.aside else "no call of a DiT was captured"
            raise InputError(
                f"{sides.dump.path}: {cause}.{_lacks(sides)} "
                f"`paritycheck show {shlex.quote(str(sides.dump.path))}` lists what was seen."
            )
    first, last = split[0], split[-1]
    if len(split) == 2 and first.present == last.present:
        _require_two_runs(first, last)
        return Task(("left", "right"), [(first.events[side], last.events[side]) for side in sorted(first.present)])
    is_open = any(event.table.view.open_role for event in first.events["train"])
    if len(split) == 1 and len(first.present) == 1 and not (first.samplers.unshown or is_open or _is_nft(first)):
        (side,) = first.present
        other = "train" if side == "rollout" else "rollout"
        raise InputError(
            f"{first.dump.path}: holds the {side} side alone. Give the {other} side's dump as a second path, or "
            f"another run of this side.{_lacks(first)}"
        )
    # A dump of one side is compared with the other side of the dump beside it.
    both = sorted(split, key=lambda sides: len(sides.present))
    train = next(sides for sides in both if "train" in sides.present)
    rollout = next((sides for sides in both if "rollout" in sides.present), train)
    return Task(("train", "rollout"), [(train.events["train"], rollout.events["rollout"])])


def _is_nft(sides: Sides) -> bool:
    return trainer_alone(rows_of(event for event in sides.events["train"] if event.record.kind == "call")) is not None


def _lacks(sides: Sides) -> str:
    gaps = "".join(f" {gap}." for gap in (*sides.dump.gaps, *silent_engines(sides.dump)))
    if any(event.record.kind == "call" and not event.record.grad for event in sides.events["train"]):
        gaps += (
            ' If its calls without grad are a sampler\'s, give its step to --tap, or use paritycheck.label("rollout").'
        )
    return gaps


def _require_two_runs(first: Sides, last: Sides) -> None:
    """A process's folder has a random name, which its copies keep."""
    ours, theirs = (
        {folder.path.resolve().name for folder in sides.dump.folders if folder.events} for sides in (first, last)
    )
    if shared := ours & theirs:
        raise InputError(
            f"{first.dump.path} and {last.dump.path}: the same capture was given twice ({min(shared)} is in both), "
            "and a dump always equals itself. Give it once, or give another run."
        )
