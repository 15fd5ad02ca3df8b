"""Tell the policy's passes in a trainer from those that are not judged."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial

from paritycheck.dump.opened import Event, Folder
from paritycheck.run.dispositions import Disposition
from paritycheck.run.updates import other_parameters


def other_passes(calls: Iterable[Event], sampled: Collection[Event]) -> dict[Event, Disposition]:
    """The calls that are not the policy's. `sampled` are those of a sampler that is not the rollout."""
    by_instance: dict[tuple[Folder, int], list[Event]] = defaultdict(list)
    found: dict[Event, Disposition] = {}
    for call in calls:
        if call.record.label == "ignore":
            found[call] = Disposition.IGNORED
        else:
            by_instance[call.folder, call.record.instance].append(call)
    for (folder, _), events in by_instance.items():
        policy = _policy_calls(events)
        found |= dict.fromkeys(set(events) - set(policy), Disposition.REFERENCE)
        found |= dict.fromkeys(_swapped(folder, policy), Disposition.SWAPPED)
        found |= dict.fromkeys((call for call in policy if call in sampled), Disposition.STRAY)
    return found


def _policy_calls(calls: list[Event]) -> list[Event]:
    """Those of a model that is called with grad or held by an optimizer, with the adapters that it trains."""
    adapted = [call for call in calls if call.record.adapters != () and (call.record.grad or not call.record.label)]
    if trained := {call.record.adapters for call in adapted if call.record.grad}:
        return [call for call in adapted if call.record.adapters in trained]
    return adapted if any(call.record.held for call in calls) else []


def _swapped(folder: Folder, calls: list[Event]) -> Iterator[Event]:
    """Calls without grad whose parameters no call with grad had between the same updates. Those are always judged."""
    trained: dict[int, set[str | None]] = defaultdict(set)
    for call in calls:
        if call.record.grad and call.record.weights:
            trained[call.record.optimizer_steps].add(call.record.weights)
    differ = cache(partial(other_parameters, folder))
    for call in calls:
        own, versions = call.record.weights, trained.get(call.record.optimizer_steps)
        if versions and own not in versions and all(differ(own, version) for version in versions):
            yield call
