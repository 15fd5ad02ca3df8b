"""Decide what is compared with what: a trainer with its rollout, or two runs."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from paritycheck.comparator.pairing.sides import Sides
from paritycheck.dump.reader import Dump, Event
from paritycheck.errors import InputError


@dataclass(frozen=True)
class Task:
    sides: tuple[str, str]
    # Events to compare, left with right. Two paired runs give two such pairs: the rollouts, and the trainers.
    events: list[tuple[list[Event], list[Event]]]


def plan_task(split: Sequence[Sides]) -> Task:
    dumps = [sides.dump for sides in split]
    if len(dumps) == 2 and dumps[0].path.resolve() == dumps[1].path.resolve():
        raise InputError(
            f"{dumps[0].path} was given twice, and a dump always equals itself. Give it once, or give another."
        )
    for dump, sides in zip(dumps, split, strict=True):
        if not sides.present:
            raise InputError(_why_empty(dump, sides))
    first, last = split[0], split[-1]
    if len(split) == 2 and first.present == last.present:
        return Task(("left", "right"), [(first.events[side], last.events[side]) for side in sorted(first.present)])
    if len(split) == 1 and len(first.present) == 1:
        (side,) = first.present
        other = "train" if side == "rollout" else "rollout"
        gaps = "".join(f" {gap}." for gap in dumps[0].gaps)
        raise InputError(
            f"{dumps[0].path}: holds the {side} side alone. Give the {other} side's dump as a second path.{gaps}"
        )
    # A dump of one side is compared with the other side of the dump beside it.
    train = next((sides for sides in split if sides.present == {"train"}), None)
    rollout = next((sides for sides in split if sides.present == {"rollout"}), None)
    train = train or next(sides for sides in split if "train" in sides.present)
    rollout = rollout or next(sides for sides in split if "rollout" in sides.present)
    return Task(("train", "rollout"), [(train.events["train"], rollout.events["rollout"])])


def _why_empty(dump: Dump, sides: Sides) -> str:
    cause = "only warm-up calls were captured" if sides.warm_up_rows else "no call of a DiT was captured"
    gaps = "".join(f" {gap}." for gap in dump.gaps)
    return f"{dump.path}: {cause}.{gaps} `paritycheck show {shlex.quote(str(dump.path))}` lists what was seen."
