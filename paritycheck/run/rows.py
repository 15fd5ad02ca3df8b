"""Rows, and pairs of them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

import numpy as np

from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.opened import Event, Stored, Table
from paritycheck.dump.schema import Record
from paritycheck.model.view import ModelView
from paritycheck.numerics.casts import relate


@dataclass(eq=False, slots=True)
class DumpRow:
    """One sample in one call or step. Rows compare by identity."""

    event: Event
    index: int
    key: int

    @property
    def record(self) -> Record:
        return self.event.record

    @property
    def view(self) -> ModelView:
        return self.event.table.view

    @property
    def position(self) -> int:
        return self.event.position(self.index)

    @property
    def sketch(self) -> np.ndarray:
        return self.event.sketches[self.index]

    @property
    def latent(self) -> Stored:
        return self.event.tensor(self.index, 0)

    @property
    def latent_digest(self) -> int:
        return self.event.digests.item(self.index, 0)

    def site(self, site: str) -> Stored | None:
        return self.event.site(self.index, site)

    def values(self, site: str) -> np.ndarray | None:
        tensor = self.site(site)
        return None if tensor is None else tensor.load()

    def input_digests(self) -> dict[str, int]:
        """By site, the latent first."""
        digests, row = self.event.digests, self.index
        return {site: digests.item(row, column) for site, column in _input_columns(self.event.table)}

    def cond(self) -> tuple[int, ...]:
        """The digests of its inputs, other than the latent and the timestep."""
        timesteps = self.view.timesteps
        return tuple(digest for site, digest in list(self.input_digests().items())[1:] if site not in timesteps)

    def timestep(self) -> tuple[int, ...]:
        return tuple(found.digest for site in self.view.timesteps if (found := self.site(site)))


class Class(list[DumpRow]):
    """Rows of one side with identical inputs, in time order. Classes compare by identity."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]


@dataclass(eq=False, slots=True)
class Pair:
    """A train row (left) with its rollout row (right), or the same row in two runs."""

    left: DumpRow
    right: DumpRow
    # Every row on the right with the same inputs as `right`, itself included.
    members: Class
    step: int = 0
    # The two rows as they were before their shards were put together.
    before_joining: "tuple[DumpRow, DumpRow] | None" = None

    def __getitem__(self, side: int) -> DumpRow:
        return (self.left, self.right)[side]

    def __iter__(self) -> Iterator[DumpRow]:
        return iter((self.left, self.right))

    @property
    def recorded(self) -> tuple[DumpRow, DumpRow]:
        """The rows that steps and branches refer to."""
        return self.before_joining or (self.left, self.right)


def rows_of(events: Iterable[Event]) -> list[DumpRow]:
    return [DumpRow(event, index, key) for event in events for index, key in enumerate(row_keys(event.sketches))]


time_of: Callable[[DumpRow], int] = attrgetter("event.record.time")


def timesteps_of(row: DumpRow) -> np.ndarray | None:
    """One number, or one for each token or frame."""
    found = (values for site in row.view.timesteps if (values := row.values(site)) is not None and values.size)
    return None if (values := next(found, None)) is None else values.astype(np.float64)


def timestep_of(row: DumpRow) -> float | None:
    return None if (values := timesteps_of(row)) is None else float(values.max())


@lru_cache(maxsize=1024)
def _input_columns(table: Table) -> list[tuple[str, int]]:
    inputs = dict.fromkeys(slot.site for slot in table.layout.slots if slot.role == "input")
    return [(site, int(table.columns[table.index[site]])) for site in inputs]


def same_latent(row: DumpRow, other: DumpRow) -> bool:
    """Whether the two latents are equal, or one is exactly a cast or a multiple of the other."""
    if row.sketch.tobytes() == other.sketch.tobytes():
        return True
    relation = relate(row.sketch, other.sketch)
    return relation is not None and relation.exact
