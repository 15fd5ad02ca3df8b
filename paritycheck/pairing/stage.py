"""From dumps to pairs of rows."""

from dataclasses import dataclass, field

from paritycheck.dump.opened import Event
from paritycheck.pairing.conventions import translate
from paritycheck.pairing.left_out import LeftOut
from paritycheck.pairing.partners import Partners, SideRows, pair_repeat, pair_training
from paritycheck.pairing.samples import Step, tie_steps
from paritycheck.pairing.task import Task, plan_task
from paritycheck.progress import Progress
from paritycheck.run.ranks import merge_engine_ranks, merge_sequence_ranks
from paritycheck.run.rows import DumpRow
from paritycheck.run.run import Run


@dataclass(frozen=True)
class Pairing:
    run: Run
    task: Task
    partners: Partners = field(default_factory=Partners)
    # Each of these has the left's, then the right's. One event stands for the ranks that made it together.
    events: tuple[list[Event], list[Event]] = field(default_factory=lambda: ([], []))
    rows: tuple[list[DumpRow], list[DumpRow]] = field(default_factory=lambda: ([], []))
    steps: tuple[list[Step], list[Step]] = field(default_factory=lambda: ([], []))
    # What the right's capture left out.
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def sides(self) -> tuple[str, str]:
        """("train", "rollout"), or ("left", "right") for two runs."""
        return self.task.sides

    @property
    def training(self) -> bool:
        return self.sides[0] == "train"


def pair_rows(run: Run, progress: Progress) -> Pairing:
    pairing, split = Pairing(run, plan_task(run.split)), run.split
    unused = [folder for sides in split for folder in sides.dump.folders if not folder.events]
    sampled = {call for sides in split for call in sides.samplers.shown}
    for events in pairing.task.events:
        left, right = merge_engine_ranks(events[0]), merge_engine_ranks(translate(*events))
        # A rollout's smaller latents are no parts: an evaluation may sample at another size.
        right = merge_sequence_ranks(right, right if pairing.training else left)
        both = SideRows(merge_sequence_ranks(left, right), unused), SideRows(right, unused)
        found = pair_training(*both, sampled, progress) if pairing.training else pair_repeat(*both, progress)
        pairing.partners.extend(found)
        pairing.left_out.append(both[1].left_out)
        for place, side in enumerate(both):
            pairing.events[place].extend(side.events)
            pairing.rows[place].extend(side.rows)
            pairing.steps[place].extend(tie_steps(side.events, side.rows_by_call))
    return pairing
