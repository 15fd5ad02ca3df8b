"""Which of the rollout's samples have a trained row's prompt, and which of a sample's rows it is compared with."""

import math
from collections import defaultdict
from collections.abc import Sequence

from paritycheck.numerics.casts import overlap, relative_distance
from paritycheck.pairing.nft.samples import Sample
from paritycheck.run.rows import DumpRow


class Prompts:
    def __init__(self, trained: Sequence[DumpRow], samples: Sequence[Sample]) -> None:
        trained = list({row.cond(): row for row in trained}.values())
        examples = {row.event.table: row for row in (*trained, *(sample.last for sample in samples))}.values()
        # The inputs that change from step to step, such as a second latent for the audio. A trainer makes its own.
        self.moving = {row.event.layout.slots[0].site for row in examples}
        self.moving |= {site for row in examples for site in row.view.timesteps}
        holders: dict[str, dict[int, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        for sample in samples:
            for row, earlier in zip(sample.rows, sample.before or sample.rows, strict=True):
                before = earlier.input_digests()
                for site, digest in row.input_digests().items():
                    holders[site][digest].append(sample)
                    self.moving.update([site] if before.get(site, digest) != digest else [])

        def telling(site: str) -> tuple[bool, int, int]:
            """A sequence of tokens comes first, since a table of positions may have been cut into rows."""
            found = {
                one.digest: one.shape for row in trained if (one := row.site(site)) and one.digest in holders[site]
            }
            shape = next(iter(found.values()), ())
            return len(shape) > 2, len(found), math.prod(shape)

        # The input that best tells the prompts apart. None for a model that is given no prompt.
        self._site = max((site for site in holders if site not in self.moving), key=telling, default=None)
        self._holders, self._samples = holders[self._site or ""], samples

    def samples_of(self, row: DumpRow) -> Sequence[Sample]:
        if self._site is None:
            return self._samples
        return self._holders.get(row.input_digests().get(self._site, 0), ())

    def branch_of(self, row: DumpRow, sample: Sample) -> DumpRow:
        if self._site is None or len(sample.rows) == 1 or (ours := row.site(self._site)) is None:
            return sample.last
        site = self._site

        def distance(other: DumpRow) -> float:
            left, right = ours.load(), other.values(site)
            if left is None or right is None or left.ndim != right.ndim:
                return math.inf
            return relative_distance(*overlap(left, right)[:2])

        equal = (other for other in sample.rows if other.input_digests().get(site) == ours.digest)
        return next(equal, None) or min(sample.rows, key=distance)
