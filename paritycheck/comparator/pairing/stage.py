"""From dumps to pairs of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from paritycheck.comparator.pairing.partners import Partners, SideRows, pair_repeat, pair_training
from paritycheck.comparator.pairing.rows import DumpRow
from paritycheck.comparator.pairing.samples import Step, tie_steps
from paritycheck.comparator.pairing.sides import Sides
from paritycheck.comparator.pairing.task import plan_task
from paritycheck.comparator.sharding.ranks import merge_engine_ranks, merge_trainer_ranks, missing_ranks
from paritycheck.dump.reader import Event
from paritycheck.progress import Progress


@dataclass(frozen=True)
class Pairing:
    split: Sequence[Sides]
    # ("train", "rollout"), or ("left", "right") for two runs.
    sides: tuple[str, str]
    partners: Partners
    # Each of these has the left's, then the right's.
    rows: tuple[list[DumpRow], list[DumpRow]]
    steps: tuple[list[Step], list[Step]]
    events: list[Event]
    # What the dumps lack.
    gaps: list[str]

    @property
    def training(self) -> bool:
        return self.sides[0] == "train"


def pair_rows(split: Sequence[Sides], progress: Progress) -> Pairing:
    task = plan_task(split)
    gaps = [gap for sides in split for gap in (*sides.dump.gaps, *missing_ranks(sides.dump))]
    pairing = Pairing(split, task.sides, Partners(), ([], []), ([], []), [], gaps)
    for events in task.events:
        (left, lost_left), (right, lost_right) = map(merge_engine_ranks, events)
        gaps += lost_left + lost_right
        both = SideRows(merge_trainer_ranks(left, right) if pairing.training else left), SideRows(right)
        pairing.partners.extend((pair_training if pairing.training else pair_repeat)(*both, progress))
        for side, rows, steps in zip(both, pairing.rows, pairing.steps, strict=True):
            rows += side.rows
            steps += tie_steps(side.events, side.rows_by_call)
            pairing.events.extend(side.events)
    return pairing
