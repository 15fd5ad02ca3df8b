"""The one way from a run to its result: cut windows, pair, measure, run the rules, explain, apply the policy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paritycheck.errors import InputError
from paritycheck.explain.diagnose import diagnose
from paritycheck.explain.places import locate
from paritycheck.measure.case import Case, measure_run
from paritycheck.measure.facts import facts_of
from paritycheck.plain.by_name import compare_plain
from paritycheck.policy import Policy
from paritycheck.progress import Progress, no_progress
from paritycheck.replay.accept import look_behind
from paritycheck.result import Facts, Result
from paritycheck.result.entry import Entry, doubt, note
from paritycheck.result.standards import Series
from paritycheck.result.windows import WindowVerdict
from paritycheck.rules.coverage import idle_window, incomplete, inferred, nothing_judged
from paritycheck.rules.coverage.window import RULE as WINDOW
from paritycheck.rules.coverage.window import window_entries
from paritycheck.rules.forward.unequal import unequal_sites
from paritycheck.rules.registry import run_checks
from paritycheck.rules.standard.metric_gap import metric_entries
from paritycheck.rules.standard.standard import lapsed_entries, standard_entries
from paritycheck.run.run import Run
from paritycheck.run.windows import history
from paritycheck.run.windows.cut import Cut, dropped_verdicts
from paritycheck.run.windows.gather import Gathered
from paritycheck.standards.check import Target, check_run, compare_standards
from paritycheck.standards.format import Metrics, Standard
from paritycheck.standards.metrics import stream_notes
from paritycheck.standards.observation import observe
from paritycheck.standards.waivers import waive
from paritycheck.verdict import build_result, verdict


def evaluate(run: Run, policy: Policy, target: Target | None = None, progress: Progress = no_progress) -> Result:
    if not run.split:
        return _conclude(run, Facts(), [], policy, target)
    # Windows come first, since they show which rows the engine's capture missed.
    windows, of_windows = _windows(run, policy) if run.is_one_run and not run.is_window else ((), [])
    case = measure_run(run, policy.clip_range, policy.flags, progress)
    # A window's finding only points to another, which says more where the whole run shows it too.
    entries = sorted([*of_windows, *diagnose(case, run_checks(case))], key=lambda entry: entry.rule == WINDOW.id)
    details = {"windows": windows, "onset": history.onset(windows)}
    return _conclude(run, facts_of(case), entries, policy, target, case, progress, **details)


def evaluate_files(left: Path, right: Path, metrics: Metrics | None, policy: Policy, progress: Progress) -> Result:
    return _conclude(Run(metrics=metrics), *compare_plain(left, right, progress), policy)


def evaluate_standards(
    paths: Sequence[Path], old: Standard, new: Standard, policy: Policy, globs: Sequence[str]
) -> Result:
    checked = compare_standards(paths, old, new, policy.config, globs)
    entries = policy.tighten([*standard_entries(checked), *metric_entries(new.metrics, None)])
    facts = Facts(paths=tuple(map(str, paths)))
    return build_result(facts, entries, standard=checked.check, metrics=checked.series, strict=policy.strict)


def _conclude(
    run: Run,
    facts: Facts,
    found: Sequence[Entry],
    policy: Policy,
    target: Target | None = None,
    case: Case | None = None,
    progress: Progress = no_progress,
    **details: Any,
) -> Result:
    notes = [note(inferred.RULE.id, text) for text in (*stream_notes(run.metrics), *run.notes)]
    notes += lapsed_entries(policy.lapsed)
    found = [*found, *unequal_sites(facts.sites), *metric_entries(run.metrics or {}, facts.log_prob), *notes]
    waived = waive(found, facts.sites, policy.config.waivers)
    entries, acceptance = policy.accept(waived.entries), None
    if case is not None and policy.config.accept:
        entries, acceptance = look_behind(case, facts, entries, policy, progress)
    series = tuple(Series(name=name, observed=points) for name, points in (run.metrics or {}).items())
    if target is not None:
        in_doubt = any(entry.effect == "doubt" for entry in entries)
        checked = check_run(run, observe(run, facts, verdict(entries)), target, policy.config, in_doubt)
        entries += standard_entries(checked)
        series, details["standard"] = checked.series or series, checked.check
    if case is not None:
        entries = [locate(case, entry) for entry in entries]
    return build_result(
        facts,
        policy.tighten(entries),
        waivers=waived.uses,
        # Behind an accepted difference, a bound on one site would say little.
        tightest=() if policy.accepted_differences else waived.tightest,
        acceptance=acceptance,
        metrics=series,
        strict=policy.strict,
        **details,
    )


def _windows(run: Run, policy: Policy) -> tuple[tuple[WindowVerdict, ...], list[Entry]]:
    cut, verdicts = Cut(run.dumps), dropped_verdicts(dump.path for dump in run.dumps)
    judge = WindowJudge(policy, None, verdicts)
    verdicts += [judged for window in cut for judged in judge(window).windows]
    ordered = tuple(sorted({each.time: each for each in verdicts}.values(), key=lambda each: each.number))
    return ordered, [*window_entries(ordered, cut.engine_went_on)]


class WindowJudge:
    """Takes windows in their order. It remembers the one before, and nothing that grows with the run."""

    def __init__(self, policy: Policy, target: Target | None, dropped: Sequence[WindowVerdict]) -> None:
        self._policy, self._target, self._dropped = policy, target, [each.time for each in dropped]
        self._number = 0
        self._before: dict[str, history.Circumstances] = {}

    def __call__(self, window: Gathered) -> Result:
        while self._dropped and self._dropped[0] <= window.parts[0].window.opened:
            self._number += self._dropped.pop(0) < window.parts[0].window.opened
        result, now = self._result(window), history.circumstances(window, self._before)
        is_idle = result.verdict == "inconclusive" and any(e.disposition == idle_window.RULE.id for e in result.ledger)
        summed = history.sum_up(self._number, window, result, is_idle, [*history.changes(self._before, now)])
        self._number += 1
        self._before |= now
        return replace(result, windows=(summed,))

    def _result(self, window: Gathered) -> Result:
        unjudged = Facts(sides=("train", "rollout"), paths=tuple(str(dump.path) for dump in window.dumps))
        if not (window.events("train") and window.events("rollout")):
            gaps = [doubt(incomplete.RULE.id, gap) for dump in window.dumps for gap in dump.gaps]
            return build_result(unjudged, gaps or [idle_window.idle_window(window.run)])
        try:
            return evaluate(window.run, self._policy, self._target)
        except InputError as error:
            return build_result(unjudged, [doubt(nothing_judged.RULE.id, str(error))])
