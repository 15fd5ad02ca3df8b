"""Rollout rows with the same inputs, on one version of the weights, must agree."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from paritycheck.dump.opened import Event, Folder
from paritycheck.dump.sites import OUTPUT
from paritycheck.pairing.timeline import Timeline, leeway
from paritycheck.run.rows import Class, DumpRow, Pair, time_of


def _replica(row: DumpRow) -> tuple[Folder, int]:
    return row.event.folder, row.record.instance


def _output(row: DumpRow) -> int | None:
    output = row.site(OUTPUT)
    return None if output is None else output.digest


def _varies(members: Class) -> bool:
    return len(members) > 1 and len({*map(_output, members)}) > 1


def other_replicas(pairs: Sequence[Pair], timeline: Timeline) -> list[Pair]:
    """Pair a judged row also with each other output that its class has, where no update lies between."""
    varies, found = cache(_varies), []
    for pair in {pair.right: pair for pair in pairs if len(pair.members) > 1 and varies(pair.members)}.values():
        outputs, versions = {_output(pair.right)}, {_replica(pair.right): pair.right.record.weights}
        for place in reversed(range(bisect_right(pair.members, time_of(pair.left), key=time_of))):
            other = replace(pair, right=pair.members[place])
            if timeline.order(other) != "on-policy":
                break
            # A replica whose own weights have changed since was synced, and its earlier rows are of another version.
            latest = versions.setdefault(_replica(other.right), other.right.record.weights)
            if other.right.record.weights == latest and _output(other.right) not in outputs:
                outputs.add(_output(other.right))
                found.append(other)
    return found


def disagreeing_replicas(
    classes: Sequence[Class], pairs: Sequence[Pair], train_calls: Collection[Event], timeline: Timeline
) -> list[tuple[DumpRow, DumpRow]]:
    """For the classes that no judged row replays, each replica's last word between two updates is compared."""
    models = {(call.folder, call.record.instance) for call in train_calls}
    trainers = {folder for folder, _ in models}
    updates = sorted(time for model in models for time in timeline.updates(*model))
    judged = {member for members in {pair.members for pair in pairs if len(pair.members) > 1} for member in members}
    found = []
    for members in (members for members in classes if members[0] not in judged and _varies(members)):
        last: dict[int, dict[tuple[Folder, int], DumpRow]] = defaultdict(dict)
        for row in (row for row in members if row.event.folder not in trainers and row.record.adapters != ()):
            latest = time_of(row) + max((leeway(folder, row.event.folder) for folder in trainers), default=0)
            if (version := bisect_right(updates, time_of(row))) == bisect_right(updates, latest):
                last[version][_replica(row)] = row
        for first, *others in (rows.values() for rows in last.values()):
            found += [(first, other) for other in others if _output(other) != _output(first)]
    return found
