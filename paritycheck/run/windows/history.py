"""Sum up each window, say what changed since the one before, and find when a fault began."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.opened import Event
from paritycheck.result import Result
from paritycheck.result.windows import Onset, Outcome, WindowVerdict
from paritycheck.run.windows.gather import Gathered

_SIDES = ("train", "rollout")


@dataclass(frozen=True)
class Circumstances:
    """One side in one window."""

    # All that have served this side so far.
    processes: frozenset[tuple[str, int, int]]
    settings: dict[str, str]
    last_weights: str | None


def circumstances(window: Gathered, before: dict[str, Circumstances]) -> dict[str, Circumstances]:
    """An engine's folders reach beyond the window, so only its calls on latents that the window trained count."""
    train = window.events("train")
    trained = {key for event in train for key in row_keys(event.sketches)}
    rollout = [event for event in window.events("rollout") if not trained.isdisjoint(row_keys(event.sketches))]
    found = {side: _circumstances(events) for side, events in zip(_SIDES, (train, rollout), strict=True) if events}
    known = {side: each.processes for side, each in before.items()}
    return {side: replace(each, processes=each.processes.union(known.get(side, ()))) for side, each in found.items()}


def _circumstances(events: Sequence[Event]) -> Circumstances:
    settings: dict[str, set[str]] = defaultdict(set)
    for event in {(each.folder, each.table, each.record.autocast): each for each in events}.values():
        layout, process = event.layout, event.folder.process
        found = {"device": process.device, "ranks": process.world_size, **process.libraries, **layout.flags}
        found |= layout.arguments
        found |= {f"dtype of {slot.site}": slot.dtype for slot in layout.slots if slot.role == "input"}
        if event.record.kind == "call":
            found["autocast"] = event.record.autocast or "off"
        for name, value in found.items():
            settings[name].add(str(value))
    calls = [event for event in events if event.record.kind == "call" and event.record.adapters != ()]
    last = max(calls, key=lambda call: call.record.time, default=None)
    return Circumstances(
        frozenset((each.folder.process.host, each.folder.process.pid, each.folder.process.started) for each in events),
        {name: " and ".join(sorted(values)) for name, values in settings.items()},
        last.record.weights if last else None,
    )


def changes(before: dict[str, Circumstances], now: dict[str, Circumstances]) -> Iterator[str]:
    shared = [side for side in _SIDES if side in before and side in now]
    for side in shared:
        old, new = before[side], now[side]
        if new.processes - old.processes:
            yield "the trainer was restarted" if side == "train" else "a new process began to sample"
        for name in sorted(old.settings.keys() & new.settings.keys()):
            if old.settings[name] != new.settings[name]:
                yield f"the {side} side's {name} went from {old.settings[name]} to {new.settings[name]}"
    same = [side for side in shared if before[side].last_weights == now[side].last_weights]
    if len(shared) == 2 and same == ["rollout"]:
        yield "the trainer's weights changed, and the rollout's did not"


def sum_up(number: int, window: Gathered, result: Result, is_idle: bool, changed: Sequence[str]) -> WindowVerdict:
    outcome: Outcome = ("missed" if window.missed else "empty") if is_idle else result.verdict
    finding = next(iter(result.standing), None) if outcome == "mismatch" else None
    standard = (*result.standard.failures, *result.standard.doubts) if result.standard else ()
    reasons = (*result.failures, *result.doubts, *standard, *result.warnings)
    ratio, opening = (result.loss and result.loss.ratio) or result.log_prob, window.parts[0].window
    return WindowVerdict(
        number=number,
        unit=opening.unit,
        first=opening.first,
        time=opening.opened,
        optimizer_steps=min((event.record.optimizer_steps for event in window.events("train")), default=0),
        outcome=outcome,
        rows=result.rows.paired,
        compared=result.tensors.compared,
        bit_exact=result.tensors.bit_exact,
        log_prob_mean_abs_diff=result.log_prob.log_prob_mean_abs_diff if result.log_prob else None,
        ratio_abs_minus_1=ratio.ratio_abs_minus_1 if ratio else None,
        clipfrac=ratio.clipfrac if ratio else None,
        cause=finding.cause if finding else None,
        site=finding.site if finding else None,
        reason=None if finding or outcome in ("parity", "equivalent") else next(iter(reasons), None),
        changes=tuple(changed),
    )


def onset(windows: Sequence[WindowVerdict]) -> Onset | None:
    bad = next((place for place, window in enumerate(windows) if window.outcome == "mismatch"), None)
    if bad is None:
        return None
    good = next((place for place in reversed(range(bad)) if windows[place].passed), None)
    if good is None:
        return Onset(last_good=None, first_bad=windows[bad].number)
    since, last, first = windows[good + 1 : bad + 1], windows[good], windows[bad]
    between = list(dict.fromkeys(change for window in since for change in window.changes))
    if first.optimizer_steps > last.optimizer_steps and first.first > last.first:
        steps = first.optimizer_steps - last.optimizer_steps
        between.insert(0, "the first update" if last.optimizer_steps + steps == 1 else f"optimizer steps: {steps}")
    between.append(f"time: {timedelta(seconds=round(max(0, first.time - last.time) / 1e9))}")
    return Onset(last_good=last.number, first_bad=first.number, between=tuple(between))
