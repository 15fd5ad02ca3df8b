"""Let the accepted kinds of difference pass, once it is shown that nothing else hides behind them."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from paritycheck.dump import sites
from paritycheck.dump.sites import lies_in
from paritycheck.measure.case import Case
from paritycheck.policy import Policy
from paritycheck.progress import Progress
from paritycheck.replay import wording
from paritycheck.replay.exact import UNLIKE, exact_findings
from paritycheck.replay.readings import Reading
from paritycheck.replay.rows import Means, Replays, replay_rows
from paritycheck.replay.steps import step_outcomes
from paritycheck.replay.weights import Weights
from paritycheck.result import Facts, Finding
from paritycheck.result.acceptance import ROUNDING, Acceptance
from paritycheck.result.entry import BEFORE_THE_DIT, Effect, Entry, cause_of_tensors

# The causes that a replay cannot follow. At their own sites its faults are theirs.
_UNREPLAYED = ("randomness", "stale-cache", "token-order")


def look_behind(
    case: Case, facts: Facts, entries: Sequence[Entry], policy: Policy, progress: Progress
) -> tuple[list[Entry], Acceptance]:
    """Rule on the unequal sites and their causes. What is not shown to pass stays a fault, or becomes a doubt."""
    kinds = policy.accepted_differences
    failing = [entry.site for entry in entries if entry.scope == "site" and entry.effect == "fault" and entry.site]
    if not (kinds and failing):
        return [*entries], Acceptance(kinds=policy.config.accept)
    groups = [group for group in case.judgement.matching.groups if not group.equal.all()]
    waived = {entry.site for entry in entries if entry.scope == "site" and entry.effect == "waived" and entry.site}
    recorded = [row.event.layout.checkpoint for group in groups for row in group.pairs[0].recorded]
    # A recipe's random model is deleted with its run, so only a new capture can bring it back.
    recorded = [path for path in recorded if not case.is_recipe or os.path.exists(path)]
    weights = Weights(policy.weights, recorded)
    exact = list(exact_findings(case, groups, kinds, weights))
    unlike = {finding.site for finding in exact if finding.cause in UNLIKE}
    within = any(not (sites.is_input(site) or sites.is_step(site)) for site in failing)
    means = Means(kinds, policy.model, weights, policy.device, tuple(case.run.dumps))
    replays = replay_rows(groups, unlike, means, progress) if within else Replays()
    doubts = [*replays.doubts, *wording.doubts([one for one in replays.readings if one.owner not in waived])]
    in_steps: list[Finding] = []
    for outcome in step_outcomes(case, case.judgement.judged_steps, waived):
        if isinstance(outcome, Finding):
            in_steps.append(outcome)
        else:
            doubts.append(outcome)

    known = [entry.finding for entry in entries if entry.scope == "tensors" and entry.finding]
    stated = [entry.finding for entry in entries if entry.scope == "rows" and entry.finding]
    more = _merged(_besides([*known, *stated], [*exact, *in_steps]))
    found = _settled(case, [*known, *more], replays, kinds, facts.coverage.one_sided)
    if not any(_ruled_cause(one, waived, False).effect == "fault" and not one.may_be_rounding for one in found):
        doubts += replays.of_other_rows
        # A row with equal bits throughout clears every module, as a replayed row without a fault does.
        if len(groups) == len(case.judgement.matching.groups):
            doubts += wording.knock_ons(replays.readings)
    causes = [_ruled_cause(finding, waived, bool(doubts)) for finding in found]
    blamed: dict[Effect, set[str]] = defaultdict(set)
    for entry in causes:
        blamed[entry.effect].update(entry.finding.all_sites if entry.finding else ())
    blamed["accepted"].update(site for finding in stated if finding.cause in kinds for site in finding.all_sites)
    others = [_ruled_site(e, blamed, bool(doubts)) if e.scope == "site" else e for e in entries if e.scope != "tensors"]
    before = [entry for entry in others if entry.explains_rest or entry.position == BEFORE_THE_DIT]
    after = [entry for entry in others if not (entry.explains_rest or entry.position == BEFORE_THE_DIT)]
    acceptance = Acceptance(
        kinds=policy.config.accept,
        faults=sum(entry.effect == "fault" for entry in causes),
        rows_replayed=replays.rows,
        rows_without_values=replays.without_values,
        envelope=replays.envelope or None,
        sensitivity_without_values=replays.sensitivity,
        dtype=replays.dtype,
        accuracy=wording.accuracy(replays.readings),
        sensitivity=wording.sensitivity(replays.readings),
        within_parents=wording.within_parents(replays.readings),
    )
    # What is accepted once it is shown to be rounding comes last, even while it is in doubt.
    return [
        *before,
        *(entry for entry in causes if entry.effect != "doubt"),
        *after,
        *(entry for entry in causes if entry.effect == "doubt"),
        *(doubt.entry(case) for doubt in {one.text: one for one in doubts}.values()),
    ], acceptance


def _ruled_cause(finding: Finding, waived: set[str], in_doubt: bool) -> Entry:
    entry = cause_of_tensors(finding)
    if waived.issuperset(finding.all_sites):
        return entry.with_effect("waived")
    if finding.accepted:
        return entry.with_effect("doubt" if in_doubt and finding.may_be_rounding else "accepted")
    return entry


def _ruled_site(entry: Entry, blamed: Mapping[Effect, set[str]], in_doubt: bool) -> Entry:
    if entry.effect == "waived" or entry.site in blamed["fault"]:
        return entry
    if sites.is_input(entry.site or ""):
        return entry.with_effect("accepted") if entry.site in blamed["accepted"] else entry
    return entry.with_effect("doubt" if in_doubt else "accepted")


def _settled(
    case: Case, known: Sequence[Finding], replays: Replays, kinds: Collection[str], one_sided: Sequence[Sequence[str]]
) -> list[Finding]:
    """The known findings with the replay's, in the order of execution, and marked where they are accepted."""
    firm = _with_quantized(case, [finding for finding in known if not finding.may_be_rounding], replays.readings)
    firm = [one for finding in firm for one in _placed(finding, replays.readings)]
    explained = {site for one in firm if _explains_faults(one, kinds) for site in one.all_sites}
    skipped = [site for one in firm if one.cause == "skipped" for site in one.all_sites]
    readings = [reading for reading in replays.readings if not _covers(reading, skipped)]
    faults = _merged(fault for fault in wording.faults(case, readings) if fault.site not in explained)
    faulty = {site for fault in faults for site in fault.all_sites}
    quantized = {reading.owner for reading in replays.readings if reading.quantized}
    # The replay's word on a module stands in for a guess from its digests.
    settled = ROUNDING in kinds and bool(replays.rows) and not (replays.doubts or replays.of_other_rows)
    guesses = [
        replace(finding, accepted=finding.cause in kinds or ROUNDING in kinds)
        for finding in known
        if finding.may_be_rounding
        and finding.site not in faulty | quantized
        and not (settled and finding.cause == "unknown")
    ]
    if settled and not faults:
        # A mask that one side alone is given was suspected, and the other side has computed the same without it.
        firm = [one for one in firm if not (one.cause == "padding" and one.site in (*one_sided[0], *one_sided[1]))]
    ordered = [*(one for one in firm if not _after_the_dit(one)), *faults, *filter(_after_the_dit, firm)]
    return [*(replace(finding, accepted=finding.cause in kinds) for finding in ordered), *guesses]


def _placed(finding: Finding, readings: Sequence[Reading]) -> list[Finding]:
    """Without values, a call's random draws are blamed on its first unequal module. The replay shows where they are."""
    if (finding.cause, finding.confidence) != ("randomness", "likely") or not readings:
        return [finding]
    faulty = [reading.owner for reading in readings if reading.sizes.excess and not reading.knock_on]
    places = tuple(site for site in finding.all_sites if site in faulty) or tuple(faulty[:1])
    return [replace(finding, site=places[0] or finding.site, sites=places)] if places else []


def _explains_faults(finding: Finding, kinds: Collection[str]) -> bool:
    """Whether a fault that the replay finds at this finding's sites is the finding itself."""
    return finding.cause in _UNREPLAYED or finding.cause not in (*kinds, "quantized")


def _with_quantized(case: Case, firm: Sequence[Finding], readings: Sequence[Reading]) -> list[Finding]:
    """The layers whose quantization the replay has reproduced take the place of what their weights' digests said."""
    shown = {reading.owner for reading in readings if reading.quantized and reading.quantized.of_weights}
    kept = []
    for finding in firm:
        if finding.cause in ("quantized", "weight-value", "weight-cast") and shown.intersection(finding.all_sites):
            rest = tuple(site for site in finding.all_sites if site not in shown)
            kept += [replace(finding, site=rest[0], sites=rest)] if rest else []
        else:
            kept.append(finding)
    return [*kept, *wording.quantized(case, readings)]


def _covers(reading: Reading, skipped: Sequence[str]) -> bool:
    """Whether a module that one side skipped in this row lies in what the reading measures."""
    return any(lies_in(path, site) for path in reading.unseen for site in skipped)


def _after_the_dit(finding: Finding) -> bool:
    return sites.is_step(finding.site)


def _besides(known: Sequence[Finding], more: Iterable[Finding]) -> Iterator[Finding]:
    stated = {(finding.cause, site) for finding in known if not finding.may_be_rounding for site in finding.all_sites}
    return (finding for finding in more if (finding.cause, finding.site) not in stated)


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """The same cause at the same place of several blocks is one finding."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.cause, sites.in_any_block(finding.site)), []).append(finding)
    return [replace(same[0], sites=tuple(dict.fromkeys(one.site for one in same))) for same in alike.values()]
