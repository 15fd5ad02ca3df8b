"""A run: its dumps, split into sides, and its metric stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from paritycheck.dump.ending import TrainerEnd, trainer_ends
from paritycheck.dump.engines import silent_engines
from paritycheck.dump.opened import Dump
from paritycheck.result.standards import Point
from paritycheck.run.ranks import missing_ranks
from paritycheck.run.sides import Sides


@dataclass(frozen=True, eq=False)
class Run:
    """It may also be two runs, which are compared with each other, or a metric stream alone."""

    split: Sequence[Sides] = ()
    # None where it has no stream.
    metrics: dict[str, tuple[Point, ...]] | None = None
    # What messages call it: its first dump, or its stream.
    name: str = ""
    # Why its dump's own stream was left out.
    notes: tuple[str, ...] = ()
    # It is one window of a longer run. Its two sides then belong together, even if no row pairs.
    is_window: bool = False
    # In a window: the engine's capture has none of the latents that were trained.
    is_missed: bool = False

    @property
    def dumps(self) -> list[Dump]:
        return [sides.dump for sides in self.split]

    @property
    def is_one_run(self) -> bool:
        """One folder, or a folder for each side."""
        return len(self.split) < 2 or not self.split[0].present & self.split[1].present

    @cached_property
    def gaps(self) -> list[str]:
        """The parts of the run that the dumps lack."""
        return [gap for dump in self.dumps for gap in (*dump.gaps, *missing_ranks(dump), *silent_engines(dump))]

    @cached_property
    def trainer_ends(self) -> list[TrainerEnd]:
        """A window does not show how the run ended."""
        return [] if self.is_window else [end for dump in self.dumps for end in trainer_ends(dump)]
