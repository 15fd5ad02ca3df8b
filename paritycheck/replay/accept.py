"""Let the accepted kinds of difference pass, once it is shown that nothing else hides behind them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from paritycheck.dump import sites
from paritycheck.dump.sites import lies_in
from paritycheck.measure.case import Case
from paritycheck.measure.ledger.counts import capture_entry
from paritycheck.progress import Progress
from paritycheck.replay import wording
from paritycheck.replay.exact import UNLIKE, exact_findings
from paritycheck.replay.kinds import OF_TRAINING, is_within, names
from paritycheck.replay.readings import Reading
from paritycheck.replay.rows import Replays, replay_rows
from paritycheck.replay.steps import step_outcomes
from paritycheck.result import Finding, Result, Site
from paritycheck.result.acceptance import ROUNDING, Acceptance

# The causes that a replay cannot follow. At their own sites its faults are theirs.
_UNREPLAYED = ("randomness", "stale-cache", "token-order")


def accept(result: Result, case: Case, kinds: Sequence[str], model: str | None, progress: Progress) -> Result:
    """Mark the sites and findings that pass. What is not shown to pass is left as it was."""
    if all(site.bit_exact == site.compared or site.waived is not None for site in result.sites):
        return replace(result, acceptance=Acceptance(kinds=tuple(kinds)))
    groups = [group for group in case.judgement.matching.groups if not group.equal.all()]
    waived = {site.site for site in result.sites if site.waived is not None}
    exact = list(exact_findings(case, groups, kinds))
    unlike = {finding.site for finding in exact if finding.cause in UNLIKE}
    replays = (
        replay_rows(groups, unlike, kinds, model, case.capture, progress) if _differs_within(result) else Replays()
    )
    doubts = [*replays.doubts, *wording.doubts([one for one in replays.readings if one.owner not in waived])]
    in_steps: list[Finding] = []
    for outcome in step_outcomes(case, case.judgement.judged_steps, waived):
        if isinstance(outcome, Finding):
            in_steps.append(outcome)
        else:
            doubts.append(outcome)

    found = _settled(case, _with(result.findings, [*exact, *in_steps]), replays, kinds, result.coverage.one_sided)
    found = [replace(finding, waived=waived.issuperset(names(finding))) for finding in found]
    doubts = [*dict.fromkeys(doubts)]
    standing = [finding for finding in found if not (finding.accepted or finding.waived)]
    if doubts:
        found = [replace(finding, accepted=False) if finding.may_be_rounding else finding for finding in found]
    return replace(
        result,
        sites=tuple(_marked_site(site, found, standing, bool(doubts)) for site in result.sites),
        findings=tuple(sorted(found, key=lambda finding: finding not in standing)),
        doubts=(*result.doubts, *doubts),
        ledger=(*result.ledger, *(capture_entry("not-replayed", "doubt", doubt) for doubt in doubts)),
        tightest=(),
        acceptance=Acceptance(
            kinds=tuple(kinds),
            faults=len(standing),
            rows_replayed=replays.rows,
            rows_without_values=replays.without_values,
            envelope=replays.envelope or None,
            dtype=replays.dtype,
            accuracy=wording.accuracy(replays.readings),
            sensitivity=wording.sensitivity(replays.readings),
            within_parents=wording.within_parents(replays.readings),
        ),
    )


def _settled(
    case: Case, known: Sequence[Finding], replays: Replays, kinds: Collection[str], one_sided: Sequence[Sequence[str]]
) -> list[Finding]:
    """The comparator's findings with the replay's, in the order of execution, and marked where they are accepted."""
    firm = [finding for finding in known if not finding.may_be_rounding]
    explained = {site for one in firm if one.cause not in kinds or one.cause in _UNREPLAYED for site in names(one)}
    skipped = [site for one in firm if one.cause == "skipped" for site in names(one)]
    readings = [reading for reading in replays.readings if not _covers(reading, skipped)]
    faults = _merged(fault for fault in wording.faults(case, readings) if fault.site not in explained)
    faulty = {site for fault in faults for site in names(fault)}
    # The replay's word on a module stands in for the comparator's guess.
    settled = ROUNDING in kinds and bool(replays.rows) and not replays.doubts
    guesses = [
        replace(finding, accepted=finding.cause in kinds or ROUNDING in kinds)
        for finding in known
        if finding.may_be_rounding and finding.site not in faulty and not (settled and finding.cause == "unknown")
    ]
    if settled and not faults:
        # A mask that one side alone is given was suspected, and the other side has computed the same without it.
        firm = [one for one in firm if not (one.cause == "padding" and one.site in (*one_sided[0], *one_sided[1]))]
    ordered = [*(one for one in firm if not _after_the_dit(one)), *faults, *filter(_after_the_dit, firm)]
    return [*(replace(finding, accepted=finding.cause in kinds) for finding in ordered), *guesses]


def _covers(reading: Reading, skipped: Sequence[str]) -> bool:
    """Whether a module that one side skipped in this row lies in what the reading measures."""
    return any(lies_in(path, site) for path in reading.unseen for site in skipped)


def _differs_within(result: Result) -> bool:
    return any(site.bit_exact < site.compared and site.waived is None and is_within(site.site) for site in result.sites)


def _after_the_dit(finding: Finding) -> bool:
    return sites.is_step(finding.site) or finding.cause in OF_TRAINING


def _with(findings: Sequence[Finding], more: Iterable[Finding]) -> list[Finding]:
    """The comparator's findings, and those that it did not make."""
    stated = {(finding.cause, site) for finding in findings if not finding.may_be_rounding for site in names(finding)}
    return [*findings, *_merged(finding for finding in more if (finding.cause, finding.site) not in stated)]


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """The same cause at the same place of several blocks is one finding."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.cause, sites.in_any_block(finding.site)), []).append(finding)
    return [replace(same[0], sites=tuple(dict.fromkeys(one.site for one in same))) for same in alike.values()]


def _marked_site(site: Site, found: Sequence[Finding], standing: Sequence[Finding], in_doubt: bool) -> Site:
    if site.bit_exact == site.compared or site.waived is not None:
        return site
    if any(site.site in names(finding) for finding in standing):
        return site
    if sites.is_input(site.site):
        return replace(site, accepted=any(one.accepted and site.site in names(one) for one in found))
    return replace(site, accepted=not in_doubt, undecided=in_doubt)
