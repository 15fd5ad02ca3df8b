"""Set the weights that each trained sample came from against those of the trainer's old policy."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

from paritycheck.measure.nft.weights import Agreement, Agreements, version_of
from paritycheck.pairing.nft.noised import Noised
from paritycheck.run.rows import DumpRow, Pair, time_of
from paritycheck.run.updates import update_times

# A trained model: its host, its process and its instance there. Under `--every` it has a folder for each window.
Model = tuple[str, int, int]


def model_of(row: DumpRow) -> Model:
    return row.event.folder.process.host, row.event.folder.process.pid, row.record.instance


@dataclass(frozen=True)
class Use:
    """The first time that one version of the old policy was run on samples of one version of the rollout's weights."""

    policy: DumpRow
    # The policy's own row, in a trainer that has no other old policy.
    old: DumpRow
    sampled: DumpRow
    agreement: Agreement
    # The rollout's row is of the very sample, and not only of its prompt.
    is_traced: bool


class Rounds:
    def __init__(self, noised: Noised) -> None:
        self._noised = noised
        self.agreements = Agreements()
        self._updates = cache(self._update_times)

    def _update_times(self, model: Model) -> list[int]:
        folders = {row.event.folder for row in self.trained[model]}
        return sorted(time for folder in folders for time in update_times(folder, model[-1]))

    def updates_before(self, policy: DumpRow, row: DumpRow) -> int:
        """How many updates the policy's model had taken by the time of a row."""
        return bisect_right(self._updates(model_of(policy)), row.record.time)

    @cached_property
    def trained(self) -> dict[Model, list[DumpRow]]:
        found: dict[Model, list[DumpRow]] = defaultdict(list)
        for one in self._noised.passes:
            found[model_of(one.policy)].append(one.policy)
        return found

    @cached_property
    def sampled(self) -> list[DumpRow]:
        """The first row with each version of the rollout's weights, in their order."""
        rows = sorted((row for sample in self._noised.samples for row in sample.rows), key=time_of, reverse=True)
        return sorted({version_of(row): row for row in rows}.values(), key=time_of)

    @cached_property
    def uses(self) -> list[Use]:
        noised, found = self._noised, {}
        for pair in sorted(noised.pairs, key=lambda pair: time_of(pair.left)):
            policy, source = pair.left, noised.sources.get(pair.left)
            old = noised.old.get(policy, policy)
            if source is not None and source.is_traced:
                candidates = [row for sample in source.plausible for row in sample.rows]
            elif source is None and self._is_among_the_kept(pair):
                candidates = self.sampled
            else:
                continue
            versions = {version_of(row): row for row in candidates}
            if (key := (version_of(old), frozenset(versions))) not in found:
                # Equal noise gives nearly equal samples in two rounds. The latest before the row is the likeliest.
                rows = sorted(versions.values(), key=lambda row: (time_of(row) > time_of(policy), -time_of(row)))
                sampled = next((row for row in rows if not self.agreements.of(old, row).differs), rows[0])
                found[key] = Use(policy, old, sampled, self.agreements.of(old, sampled), source is not None)
        return list(found.values())

    def _is_among_the_kept(self, pair: Pair) -> bool:
        """A row filter hides which sample a row holds, and still keeps some rows of every rollout."""
        folder, first = pair.right.event.folder, self.sampled[0]
        is_earlier = pair.left.event.folder is first.event.folder and time_of(pair.left) < time_of(first)
        return folder.process.row_fraction < 1 and not (folder.capped or is_earlier)

    def earlier(self, use: Use, old: bool) -> list[DumpRow]:
        """A row for each version that the old policy, or the policy, had up to a use. The latest first."""
        rows = [row for row in self.trained[model_of(use.policy)] if time_of(row) <= time_of(use.policy)]
        rows = [self._noised.old[row] for row in rows if row in self._noised.old] if old else rows
        return list({version_of(row): row for row in reversed(rows)}.values())

    @cached_property
    def knows_rounds(self) -> bool:
        """Whether samples were traced, on the trainer's own clock."""
        traced = [use for use in self.uses if use.is_traced]
        return len({row.event.folder.process.host for use in traced for row in (use.policy, use.sampled)}) == 1

    def starts(self, model: Model) -> list[DumpRow]:
        """The policy row that begins each round: the first on samples that were made after a further update."""
        found: dict[int, DumpRow] = {}
        for row in self.trained[model]:
            source = self._noised.sources.get(row)
            if source is not None and source.is_traced:
                counts = (self.updates_before(row, sample.last) for sample in source.plausible)
                found.setdefault(
                    max((count for count in counts if count <= self.updates_before(row, row)), default=0), row
                )
        return list(found.values())
