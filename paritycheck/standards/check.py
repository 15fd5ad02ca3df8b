"""Check a run against a standard, or one standard against another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from paritycheck.errors import InputError
from paritycheck.result import Facts
from paritycheck.result.standards import Series, StandardCheck
from paritycheck.run.run import Run
from paritycheck.standards import upgrade
from paritycheck.standards.digests import departure
from paritycheck.standards.format import Config, Metrics, Portable, Standard
from paritycheck.standards.gradients import gradient_doubts, gradient_failures
from paritycheck.standards.metrics import check_series, select, tightest_tolerance
from paritycheck.standards.observation import Observation, portable_part
from paritycheck.standards.patterns import matches
from paritycheck.standards.provenance import changes


@dataclass(frozen=True, kw_only=True)
class Target:
    """The standard that a run must meet."""

    path: Path
    standard: Standard
    portable: bool
    # The metrics that are checked, or none for all.
    globs: tuple[str, ...]
    record_command: str


@dataclass(frozen=True)
class Checked:
    check: StandardCheck
    series: tuple[Series, ...]
    notes: tuple[str, ...]
    # All that the run lacks is the parity that the standard claims.
    only_the_claim: bool = False


def check_run(source: Run, run: Observation, target: Target, config: Config, in_doubt: bool) -> Checked:
    """`in_doubt` says that the run may have lost rows with its capture, which is no evidence against it."""
    standard, path, portable, has_dump = target.standard, target.path, target.portable, run.machine_class is not None
    lacks_parity = has_dump and bool(standard.portable and standard.portable.parity) and run.verdict == "mismatch"
    record = standard.classes.get(upgrade.class_in(standard.classes, run.machine_class))
    parts, doubts = [], []
    failures: list[str] = []
    notes: list[str] = []
    if has_dump and standard.portable is not None:
        parts.append("portable")
        failures += ["parity: the standard claims it, and the run lacks it"] * lacks_parity
        failures += portable_failures(standard.portable, run.facts, in_doubt)
    recorded: Metrics = {}
    if portable:
        if not parts:
            raise InputError(f"{path}: --portable needs a dump, and a standard recorded from one. Leave the flag out.")
    elif record is not None:
        parts.append("digests")
        run = upgrade.as_recorded(record.digests, source, run)
        failures += gradient_failures(record.gradients, run.gradients)
        failures += upgrade.failures(record.digests, run.digests)
        doubts += gradient_doubts(record.gradients, run.gradients)
        recorded = standard.metrics_of(record)
    elif has_dump and standard.classes:
        doubts.append(
            f"The standard has no record for this hardware and library class: {run.machine_class}. "
            "Record one, or judge the portable part alone with --portable."
        )
    else:
        recorded = standard.metrics
        if not recorded and not parts:
            raise InputError(f"{path}: holds no metrics to check. Compare it with a dump, or record it again.")
        if standard.classes:
            notes.append("No dump was given, so only the standard's metrics were checked: those recorded last.")
    series: tuple[Series, ...] = ()
    if recorded and run.metrics is None:
        doubts.append("The standard has metrics, and the run has no metrics.jsonl. Give the stream with --metrics.")
    elif recorded and run.metrics is not None:
        parts.append("metrics")
        series = check_series(select(recorded, target.globs, path), run.metrics, config.tolerances)
        failures += [failure for each in series for failure in each.failures]
        notes += _series_notes(series, recorded, config)
    # What a dump recorded of its machine is not comparable with what the machine that reads a stream says of itself.
    provenance = run.provenance if has_dump == bool(standard.classes) else {"commit": run.provenance["commit"]}
    check = StandardCheck(
        path=str(path),
        parts=tuple(parts),
        portable=portable,
        machine_class=run.machine_class,
        failures=tuple(failures),
        doubts=tuple(doubts),
        departure=departure(record.digests, run.traces) if record and not portable and failures else None,
        changes=changes(standard.provenance_of(record), provenance),
        record_command=target.record_command,
    )
    return Checked(check, series, tuple(notes), only_the_claim=lacks_parity and len(failures) == 1)


def portable_failures(wanted: Portable, facts: Facts, in_doubt: bool) -> Iterator[str]:
    got = portable_part(facts, "parity")
    for name in ("rows", "sites", "tensors") if not in_doubt else ():
        if getattr(got, name) < getattr(wanted, name):
            yield f"coverage: {getattr(got, name)} {name} judged, where the standard has {getattr(wanted, name)}"
    if wanted.step_observed and not got.step_observed and not in_doubt:
        yield "coverage: the step was not observed, and in the standard it was"
    for site, dtypes in wanted.entry_dtypes.items():
        if got.entry_dtypes.get(site) != dtypes and facts.rows.paired:
            yield f"{site}: {got.entry_dtypes.get(site, 'missing')}, where the standard has {dtypes}"
    if wanted.log_prob_bound is not None and facts.log_prob is not None:
        if not (gap := facts.log_prob.log_prob_mean_abs_diff) <= wanted.log_prob_bound:
            yield f"log-prob gap: {gap:.3g}, above the standard's bound of {wanted.log_prob_bound:g}"
    elif wanted.log_prob_bound is not None and not in_doubt:
        yield "log-prob gap: the standard bounds it, and the run has none"


def _series_notes(series: Sequence[Series], recorded: Metrics, config: Config) -> Iterator[str]:
    if len(series) < len(recorded):
        yield f"--metric left out {len(recorded) - len(series)} of the standard's {len(recorded)} metrics."
    for glob in config.tolerances:
        if not any(matches(name, glob) for name in recorded):
            yield f"The tolerance for {glob} is unused: it matches no metric."
    yield from filter(None, (tightest_tolerance(each) for each in series if each.failures))


def compare_standards(
    paths: Sequence[Path], old: Standard, new: Standard, config: Config, globs: Sequence[str]
) -> Checked:
    """The first is the standard, and the second stands for the run. A metric that only one has is a mismatch."""
    names = select(old.metrics | new.metrics, globs, paths[0])
    portables = old.portable is not None and new.portable is not None
    if not portables and not names.keys() & old.metrics.keys() & new.metrics.keys():
        raise InputError(f"{paths[0]} and {paths[1]} have no metric in common. Check that they describe one test.")
    shared = sorted(old.classes.keys() & new.classes.keys())
    failures, notes = [], []
    if portables:
        failures += portable_changes(old.portable, new.portable)
    elif old.portable or new.portable:
        notes.append("Only one of them was recorded from a dump, so only their metrics were compared.")
    sets = [(old.metrics_of(old.classes[name]), new.metrics_of(new.classes[name])) for name in shared]
    series: list[Series] = []
    for recorded, observed in sets or [(old.metrics, new.metrics)]:
        wanted = {name: points for name, points in recorded.items() if not globs or name in names}
        series += check_series(wanted, observed, config.tolerances)
        failures += [f"{name}: missing from the standard" for name in observed if name in names.keys() - recorded]
    failures += [failure for each in series for failure in each.failures]
    for name in shared:
        failures += gradient_failures(old.classes[name].gradients, new.classes[name].gradients)
        failures += upgrade.failures(old.classes[name].digests, new.classes[name].digests)
    notes += [f"Only one of them has the class {name}." for name in sorted(old.classes.keys() ^ new.classes.keys())]
    if (old.waivers, old.tolerances) != (new.waivers, new.tolerances):
        notes.append("Their waivers or tolerances differ.")
    if {*old.accept} != {*new.accept}:
        notes.append(
            f"They accept other differences: {', '.join(old.accept) or 'none'} -> {', '.join(new.accept) or 'none'}."
        )
    check = StandardCheck(
        path=str(paths[0]),
        parts=tuple(part for part, done in (("portable", portables), ("digests", shared), ("metrics", series)) if done),
        failures=tuple(failures),
        changes=changes(old.provenance_of(None), new.provenance_of(None)),
    )
    return Checked(check, tuple(series), tuple(notes))


def portable_changes(old: Portable | None, new: Portable | None) -> list[str]:
    def facts(part: Portable | None) -> dict[str, object]:
        fields = {} if part is None else msgspec.structs.asdict(part)
        return fields.pop("entry_dtypes", {}) | fields

    before, after = facts(old), facts(new)
    return [
        f"{key}: {f'{before[key]} -> ' if key in before else ''}{after.get(key, 'dropped')}"
        for key in after | before
        if before.get(key) != after.get(key)
    ]
