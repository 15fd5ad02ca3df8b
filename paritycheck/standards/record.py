"""Make a standard from runs, and say how it differs from the one before."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from paritycheck.errors import InputError
from paritycheck.run.run import Run
from paritycheck.standards.check import portable_changes
from paritycheck.standards.digests import departure, digest_failures
from paritycheck.standards.format import FORMAT_VERSION, ClassRecord, Config, Metrics, Provenance, Standard
from paritycheck.standards.gradients import gradient_failures
from paritycheck.standards.metrics import check_series, select, without_timings
from paritycheck.standards.observation import Observation, portable_part
from paritycheck.standards.provenance import RECIPE_PREFIX, changes


def require_whole_run(run: Run, rows: int, old: Standard | None, path: Path) -> None:
    """A run that ended early may pass on its whole rounds. It must not take the place of one that finished."""
    if old and old.portable and rows < old.portable.rows and any(end.how != "finished" for end in run.trainer_ends):
        raise InputError(
            f"{run.name}: nothing was recorded, since it has {rows} rows where the standard has {old.portable.rows}, "
            f"and the dump does not show that the trainer finished. Record a run that finishes. If this one is meant "
            f"to be the standard, delete {path} first."
        )


def build_standard(
    runs: Sequence[Observation], old: Standard | None, path: Path, config: Config, globs: Sequence[str]
) -> Standard:
    run, old = runs[0], old or Standard(metrics={})
    metrics = _chosen_metrics(run, old, globs)
    for other in runs[1:]:
        _require_repeat(run, other, metrics, config)
    classes = {
        name: replace(record, metrics=old.metrics_of(record), provenance=old.provenance_of(record))
        for name, record in old.classes.items()
    }
    portable = old.portable
    if run.machine_class is not None:
        portable = portable_part(run.facts, run.verdict)
        # Records of another recipe would fail on their own machines, for a reason that no one there could see.
        recipe = _recipe(run.provenance)
        classes = {name: record for name, record in classes.items() if not changes(record.provenance or {}, recipe)}
        if old.portable and replace(old.portable, log_prob_bound=None) != replace(portable, log_prob_bound=None):
            classes = {}
        classes.pop(run.machine_class, None)
        if classes and old.portable and old.portable.log_prob_bound and portable.log_prob_bound:
            portable = replace(portable, log_prob_bound=max(portable.log_prob_bound, old.portable.log_prob_bound))
        classes[run.machine_class] = ClassRecord(digests=run.digests, gradients=run.gradients)
    return Standard(
        format=FORMAT_VERSION,
        meta=old.meta | {"commit": run.provenance["commit"], "source": old.meta.get("source", path.stem)},
        metrics=metrics,
        provenance=run.provenance,
        portable=portable,
        classes=classes,
        waivers=config.waivers,
        tolerances=config.tolerances,
        accept=config.accept,
    )


def _recipe(provenance: Provenance) -> Provenance:
    return {key: value for key, value in provenance.items() if key.startswith(RECIPE_PREFIX)}


def _chosen_metrics(run: Observation, old: Standard, globs: Sequence[str]) -> Metrics:
    """Without globs, a standard keeps the metrics that it has, so that recording again drops no check."""
    found = run.metrics or {}
    if globs:
        return select(found, globs, run.name)
    if missing := sorted(old.metrics.keys() - found.keys()):
        raise InputError(
            f"{run.name}: lacks the standard's metrics {', '.join(missing)}. Nothing was recorded. "
            "Give the stream with --metrics, or choose the metrics anew with --metric GLOB."
        )
    chosen = {name: found[name] for name in old.metrics} or without_timings(found)
    if not chosen and run.machine_class is None:
        raise InputError(f"{run.name}: holds only timings, which do not repeat. Choose metrics with --metric GLOB.")
    return chosen


def _require_repeat(first: Observation, other: Observation, metrics: Metrics, config: Config) -> None:
    if first.machine_class != other.machine_class:
        raise InputError(
            f"{first.name} and {other.name} ran on different classes. Record each by a command of its own."
        )
    series = check_series(metrics, other.metrics or {}, config.tolerances)
    failures = [failure for each in series for failure in each.failures]
    failures += gradient_failures(first.gradients, other.gradients)
    failures += digest_failures(first.digests, other.digests)
    if left := departure(first.digests, other.traces):
        failures.append(f"they part at {left.site or 'an unknown site'} ({left.side}, {left.step})")
    if failures:
        raise InputError(
            f"{other.name} does not repeat {first.name}, so nothing was recorded:\n"
            + "".join(f"  {failure}\n" for failure in failures)
            + "Make the run deterministic, leave such metrics out with --metric GLOB, or give them a tolerance."
        )


def describe_change(old: Standard | None, new: Standard, machine_class: str | None) -> Iterator[str]:
    """Old against new, a line for each thing that changed."""
    old = old or Standard(metrics={})
    before, after = old.classes.get(machine_class or ""), new.classes.get(machine_class or "")
    yield from portable_changes(old.portable, new.portable)
    if after is not None and before is None:
        yield f"first record for this hardware and these libraries: {machine_class}"
    elif after is not None and before is not None:
        for side, digests in after.digests.items():
            if (was := before.digests[side].total if side in before.digests else "none") != digests.total:
                yield f"{side} digest: {was} -> {digests.total}"
        yield from gradient_failures(before.gradients, after.gradients)
        if len(before.gradients) != len(after.gradients):
            yield f"gradients pinned: {len(before.gradients)} updates -> {len(after.gradients)}"
    for name in old.classes.keys() - new.classes.keys():
        yield f"dropped, since it was recorded from another recipe or coverage: the record for {name}"
    recorded = old.metrics if before is None else old.metrics_of(before)
    for name in sorted(recorded.keys() | new.metrics.keys()):
        yield from _series_change(name, recorded, new.metrics)
    for waiver in (waiver for waiver in new.waivers if waiver not in old.waivers):
        yield f"waiver at {waiver.site}: {waiver.reason}"
    yield from (f"accepts {kind}" for kind in new.accept if kind not in old.accept)
    for glob, tolerance in new.tolerances.items():
        if old.tolerances.get(glob) != tolerance:
            yield f"tolerance for {glob}: rtol {tolerance.rtol:g}, atol {tolerance.atol:g}"
    yield from changes(old.provenance_of(before), new.provenance)


def _series_change(name: str, old: Metrics, new: Metrics) -> Iterator[str]:
    if name not in new:
        yield f"{name}: dropped"
    elif name not in old:
        yield f"{name}: added"
    elif len(old[name]) != len(new[name]):
        yield f"{name}: {len(old[name])} points -> {len(new[name])}"
    elif moved := [(a, b) for a, b in zip(old[name], new[name], strict=True) if repr(a) != repr(b)]:
        (old_step, old_value), (step, value) = moved[0]
        where = f"step {step}" if step == old_step else f"step {old_step} -> {step}"
        yield f"{name} at {where}: {old_value!r} -> {value!r}" + (f", and {len(moved) - 1} more" if moved[1:] else "")
