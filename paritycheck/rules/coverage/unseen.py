"""unseen: an engine ran something that its capture does not show."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from paritycheck.dump.engines import engine_of
from paritycheck.dump.opened import Event, Folder
from paritycheck.dump.sites import member_site
from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    matching = case.judgement.matching
    folders = dict.fromkeys(event.folder for events in matching.pairing.events for event in events)
    scores = case.is_training and any(event.record.kind == "step" for event in matching.pairing.events[0])
    trained = {(pair.recorded[1].event.folder, pair.right.record.seq) for pair in matching.pairs if scores}
    return (doubt(RULE.id, text) for text in (*stepless_requests(folders, trained), *unread_weights(folders)))


def stepless_requests(folders: Iterable[Folder], trained: set[tuple[Folder, int]]) -> Iterator[str]:
    """`trained` has the calls, by folder and `seq`, whose rows a trainer has scored a step for."""
    for folder in folders:
        requests = _requests(folder)
        count = 0
        for events in requests:
            calls = [event.record for event in events if event.record.kind == "call"]
            was_trained = any((folder, call.seq) in trained for call in calls)
            is_rollout = was_trained or calls[0].rollout
            # The capture, or the engine, may end between the first calls of a request and their step.
            at_end = events is requests[-1] and len({call.step for call in calls}) == 1
            cut = at_end and (folder.capped or not was_trained)
            count += is_rollout and not (calls[0].warm_up or cut) and len(calls) == len(events)
        if count:
            yield (
                f"{folder.path}: no step was recorded in {count} of the engine's rollout requests. If the program has "
                "given the engine a step function of its own, name that function with --tap, as MODULE:FUNCTION"
            )


def _requests(folder: Folder) -> list[list[Event]]:
    """Each request's calls, with the steps and taps that follow them."""
    request, numbered = None, []
    for event in folder.events:
        request = event.record.request if event.record.kind == "call" else request
        if event.record.kind != "update":
            numbered.append((request, event))
    groups = groupby(numbered, key=lambda pair: pair[0])
    return [[event for _, event in group] for number, group in groups if number is not None]


def unread_weights(folders: Iterable[Folder]) -> Iterator[str]:
    """An engine that offloads its layers has their weights only while they run."""
    for folder in folders:
        versions: dict[int, set[str]] = {}
        for event in folder.events:
            if event.record.weights and engine_of(event.layout):
                versions.setdefault(event.record.instance, set()).add(event.record.weights)
        for ids in versions.values():
            if never := sorted(set.intersection(*({*folder.unread(each)} for each in ids))):
                yield (
                    f"{folder.path}: {len(never)} of the engine's weights, such as {member_site(*never[0])}, were "
                    "never in memory when capture could read them. Turn off the engine's layerwise offload, or its "
                    "compilation and caches, for this run"
                )


RULE = Rule(
    id="unseen",
    effect="doubt",
    title="An engine ran something that its capture does not show.",
    evidence="A rollout request has no recorded step, or a weight was never in memory when capture could read it.",
    fix="Name the engine's own step function with `--tap`, or turn off its layerwise offload for this run.",
    checks=(_check,),
    rank=45,
)
