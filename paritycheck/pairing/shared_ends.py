"""Find the partner of a row whose latent input is only in part the rollout's.

An editing model takes the source's tokens or channels in one tensor with the latent. A trainer may leave them out, or
have another source, and its rows then have no rollout row's input, though they have its latent.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from paritycheck.model.parts import shared_range
from paritycheck.numerics.dtypes import cast, is_float
from paritycheck.run.rows import DumpRow

# Along whichever axis two tensors were joined, the first and the last elements are those of the two parts.
_ELEMENTS = 8


def _ends(values: np.ndarray | None) -> list[tuple[int, bytes]]:
    if values is None or not is_float(values.dtype.name):
        return []
    flat = values.reshape(-1)
    return [*enumerate(cast(end, "bfloat16").tobytes() for end in (flat[:_ELEMENTS], flat[-_ELEMENTS:]))]


class SharedEnds:
    def __init__(self, rows: Sequence[DumpRow]) -> None:
        self._rows = rows

    @cached_property
    def _by_end(self) -> dict[tuple[int, bytes], list[DumpRow]]:
        """Without the ends that stay the same from step to step, which are the source's."""
        found: dict[tuple[int, bytes], list[DumpRow]] = defaultdict(list)
        for row in {row.latent_digest: row for row in self._rows}.values():
            for end in _ends(row.latent.load()):
                found[end].append(row)
        return {end: rows for end, rows in found.items() if len({row.timestep() for row in rows}) == 1}

    def latents_like(self, row: DumpRow) -> list[int]:
        """The digests of the latent inputs that share a range with this row's."""
        ours = row.latent.load()
        return [
            other.latent_digest
            for end in _ends(ours)
            for other in self._by_end.get(end, ())
            if ours is not None and (theirs := other.latent.load()) is not None and shared_range(ours, theirs)
        ]
