"""The passes that a trainer makes on one latent, and which of them is the old policy."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from paritycheck.dump.opened import Event, Folder
from paritycheck.run.rows import DumpRow

Role = Literal["policy", "old", "reference"]
# One model or adapter beside the policy: its instance, its adapters, and its turn among the passes that share both.
Stream = tuple[int, tuple[str, ...] | None, int]


@dataclass(frozen=True, eq=False)
class Passes:
    """A row with grad, and the rows without grad on its latent, in the order of their calls."""

    policy: DumpRow
    others: list[DumpRow]

    @property
    def streams(self) -> dict[Stream, DumpRow]:
        """An average that is swapped into the weights has the policy's instance, so only its turn tells it apart."""
        # The other CFG branch is no other pass. A pass that was given another prompt still is one.
        alike = [row for row in self.others if row.cond() == self.policy.cond()]
        rest = [row for row in self.others if row.record.weights != self.policy.record.weights]
        turns: Counter[tuple] = Counter()
        found: dict[Stream, DumpRow] = {}
        for row in {row.event: row for row in alike or rest}.values():
            model = instance, adapters = row.record.instance, row.record.adapters
            found[instance, adapters, turns[model]] = row
            turns[model] += 1
        return found


def passes_of(rows: Iterable[DumpRow]) -> list[Passes]:
    trained: list[DumpRow] = []
    # The key stands for the latent, since a second model may be given it in another dtype.
    others: dict[tuple[Folder, int], list[DumpRow]] = defaultdict(list)
    for row in rows:
        if row.record.grad and not row.record.label:
            trained.append(row)
        elif row.record.label != "ignore":
            others[row.event.folder, row.key].append(row)
    return [Passes(row, _latest(row, others.get((row.event.folder, row.key), []))) for row in trained]


def _latest(policy: DumpRow, others: Sequence[DumpRow]) -> list[DumpRow]:
    """The old policy may have run on a whole round before its first update, and the reference only now."""
    earlier = [row for row in others if row.record.optimizer_steps <= policy.record.optimizer_steps]
    earlier = [row for row in earlier if row.latent_digest == policy.latent_digest] or earlier
    last = {(row.record.instance, row.record.adapters): row.record.optimizer_steps for row in earlier}
    return [row for row in earlier if row.record.optimizer_steps == last[row.record.instance, row.record.adapters]]


def old_rows(passes: Sequence[Passes], rollout: Iterable[Event]) -> dict[DumpRow, DumpRow]:
    """For each policy row, the old policy's. A pass with the adapter off is a reference.

    Among several others, the old policy is the one that moves, and then the one with most of the rollout's weights.
    """
    marks = cache(_marks)
    sampled = [marks(*version) for version in {(call.folder, call.record.weights) for call in rollout}]
    models: dict[tuple[Folder, int], dict[Stream, dict[DumpRow, DumpRow]]] = defaultdict(lambda: defaultdict(dict))
    for one in passes:
        for stream, row in one.streams.items():
            if row.record.adapters != ():
                models[one.policy.event.folder, one.policy.record.instance][stream][one.policy] = row

    def likeness(rows: dict[DumpRow, DumpRow]) -> tuple[bool, int, bool, int]:
        first = next(iter(rows.values()))
        versions = {marks(first.event.folder, weights) for weights in {row.record.weights for row in rows.values()}}
        shared = sum(max((len(version & other) for other in sampled), default=0) for version in versions)
        return len(versions) > 1, shared, not first.record.label, len(rows)

    return {policy: row for own in models.values() for policy, row in max(own.values(), key=likeness).items()}


def _marks(folder: Folder, weights: str | None) -> frozenset[str]:
    """They need no names, and a cast to bf16 leaves them as they are."""
    return frozenset(one.casts.get("bfloat16", one.digest) for one in folder.weights(weights) if not one.buffer)
