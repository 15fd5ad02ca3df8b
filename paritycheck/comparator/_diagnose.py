"""Turn unequal tensors into findings: one for each independent cause, the most important first."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from paritycheck.comparator._casts import relative_distance
from paritycheck.comparator._causes import (
    _batch_shape,
    _cfg,
    _compute_dtype,
    _input_cast,
    _input_value,
    _kernel,
    _latent_rounding,
    _lora,
    _padding,
    _randomness,
    _replicas,
    _schedule,
    _weights,
)
from paritycheck.comparator._causes._case import Case, compute_dtype, load_both, rounding_level, within_rounding
from paritycheck.comparator._judge import Judgement
from paritycheck.comparator._result import Finding
from paritycheck.comparator._roots import Root, find_roots, is_affected, output_differs, spreads, unequal_inputs
from paritycheck.comparator._rows import Pair
from paritycheck.comparator._steps import DRAWN, GUIDED, MEAN, NEXT, SAMPLE, SIGMAS, STD, StepPair
from paritycheck.comparator._tally import Group
from paritycheck.comparator._views import View
from paritycheck.dump._schema import OUTPUT_SITE

# Beyond this many kinds of row, further ones are counted and not examined, unless they diverge at a new site.
MAX_EXAMINED = 48
# Findings that explain one another's absence come first; then the DiT in order of execution; then the step.
_BEFORE_THE_DIT, _AFTER_THE_DIT = -1, 10**9
# How many times larger than all before it a difference must be, to be more than their consequence.
_JUMP = 30


@dataclass
class _Lead:
    finding: Finding
    position: float


def diagnose(
    case: Case, judgement: Judgement, groups: Sequence[Group], step_pairs: Sequence[StepPair]
) -> tuple[Finding, ...]:
    unequal = [group for group in groups if not group.equal.all()]
    tainted = {pair.left for group in unequal if _output_unequal(group) for pair in group.pairs}
    # Once two samplers have parted ways they never meet again, so their later latents are a symptom.
    partings = [pair.step for pair in judgement.pairs if pair.left in tainted] + [
        s.step for s in step_pairs if s.unequal
    ]
    parted = math.inf if case.is_training else min(partings, default=math.inf)
    steps = [step for step in step_pairs if step.step <= parted and (parted == math.inf or not _only_scores(step))]
    leads = [*_row_leads(case, unequal, parted), *_step_leads(case, steps, tainted, bool(judgement.missing_branches))]
    if judgement.missing_branches:
        leads.append(
            _Lead(replace(_cfg.explain_missing(case, judgement.missing_branches), reaches_output=True), _BEFORE_THE_DIT)
        )
    if ambiguous := [(row, match) for row, match in judgement.unpaired if match.candidates]:
        leads.append(
            _Lead(replace(_input_value.explain_ambiguous(case, ambiguous), reaches_output=True), _BEFORE_THE_DIT)
        )
    lone = [row for row, match in judgement.unpaired if not match.candidates], judgement.unpaired_right
    if parted == math.inf:
        leads += [
            _Lead(_input_value.explain_unpaired(case, side, rows), math.inf) for side, rows in enumerate(lone) if rows
        ]
    return _merge(leads)


def _output_unequal(group: Group) -> bool:
    return any(
        site.startswith(OUTPUT_SITE) and not equal for site, equal in zip(group.plan.sites, group.equal, strict=True)
    )


def _only_scores(step: StepPair) -> bool:
    """A trainer's step, which inherits its next latent from a sampler."""
    return NEXT in step.unequal and not step.left.event.record.drew and step.left.site(DRAWN) is None


def _row_leads(case: Case, groups: Sequence[Group], parted: float) -> Iterator[_Lead]:
    by_first_site: dict[str, list[_Lead]] = {}

    leads: list[_Lead] = []
    for number, group in enumerate(sorted(groups, key=lambda group: min(pair.step for pair in group.pairs))):
        first_site = group.plan.sites[int(np.argmin(group.equal))]
        pair = _representative(group)
        if not group.equal[0] and pair.step > parted:
            own = []
        elif number < MAX_EXAMINED or first_site not in by_first_site:
            own = sorted(_examine(case, View(group, pair)), key=_importance)
            by_first_site.setdefault(first_site, own)
            leads += own
        else:
            own = by_first_site[first_site]
        if blamed := (own or leads)[:1]:
            symptoms = max(int((~group.equal).sum()) - len(own), 0) * len(group.pairs)
            blamed[0].finding = replace(blamed[0].finding, downstream=blamed[0].finding.downstream + symptoms)
    yield from leads


def _representative(group: Group) -> Pair:
    """The earliest pair whose values a budget has not dropped."""
    pairs = sorted(group.pairs, key=lambda pair: pair.step)
    return next((pair for pair in pairs[:64] if load_both((pair.left.latent, pair.right.latent))), pairs[0])


def _examine(case: Case, view: View) -> list[_Lead]:
    reaches = output_differs(view)
    model = _compute_dtype.explain_model(case, view)
    leads = [_Lead(replace(model, reaches_output=reaches), _BEFORE_THE_DIT)] if model else []
    dtypes = compute_dtype(view.pair.left), compute_dtype(view.pair.right)
    for index in unequal_inputs(view):
        ours, theirs = view.plan.tensors(view.pair, index)
        finding = (
            _input_cast.explain(case, view, index)
            or _padding.explain(case, view, index)
            or _input_value.explain_borrowed(case, view, index)
            or _schedule.explain_timestep(case, view, index)
            or _input_value.explain(case, view, index)
        )
        if not (model and finding.cause == "input-cast" and (ours.dtype, theirs.dtype) == dtypes):
            leads.append(_Lead(replace(finding, reaches_output=reaches and spreads(view, ours)), view.position(index)))
    explained = set()
    for unit in view.units.values():
        if is_affected(view, unit):
            static = [
                _lora.explain(case, view, unit) or _weights.explain(case, view, unit),
                _randomness.explain_dropout(case, unit),
                _kernel.explain_settings(case, unit),
            ]
            # Under another compute dtype every weight is another cast; that is the same finding.
            for found in (one for one in static if one and not (model and one.cause == "weight-cast")):
                explained.add(unit.path)
                leads.append(
                    _Lead(replace(found, reaches_output=reaches), unit.exited or unit.entered or _AFTER_THE_DIT - 1)
                )
    leads += [
        _Lead(replace(found, reaches_output=reaches), at) for found, at in _replicas.explain(case, view, explained)
    ]
    if model is not None:
        return leads
    roots = list(find_roots(view, explained))
    if roots and (mask := _padding.explain_lone_mask(case, view)) is not None:
        leads.append(_Lead(replace(mask, reaches_output=reaches), 0))
        roots = [root for root in roots if root.unit in view.leaves]
    known = {lead.finding.site for lead in leads}
    for root in (root for root in roots if root.site not in known):
        finding = _explain_root(case, view, root)
        leads.append(_Lead(replace(finding, reaches_output=reaches and spreads(view, root.tensors[0])), root.position))
    if leads and all(lead.finding.cause in ("kernel", "batch-shape") for lead in leads):
        leads += _jump(case, view, reaches)
    return leads


def _explain_root(case: Case, view: View, root: Root) -> Finding:
    if (finding := _compute_dtype.explain(case, view, root)) is not None:
        return finding
    values = load_both(root.tensors)
    # TF32 has the mantissa of fp16.
    rows = view.pair.left, view.pair.right
    flags = [row.event.layout.flags for row in rows]
    reduced = any(
        one.get("tf32_matmul") or one.get("tf32_conv") or one.get("fp32_matmul", "ieee") != "ieee" for one in flags
    )
    if values is not None and not within_rounding(*values, compute_dtype(rows[0]), "float16" if reduced else None):
        return _randomness.explain(case, view, root) or _kernel.explain_large(case, view, root, values)
    if values is None and (finding := _randomness.explain(case, view, root)) is not None:
        return finding
    if (finding := _batch_shape.explain(case, view, root)) is not None:
        return replace(
            finding, evidence=_kernel.evidence(case, view, root, values), capture=None if values else case.capture
        )
    return _kernel.explain(case, view, root, values)


def _jump(case: Case, view: View, reaches: bool) -> Iterator[_Lead]:
    """Rounding makes every later tensor unequal, and so could hide a real fault. Look for a leap in the error."""
    level = rounding_level(compute_dtype(view.pair.left))
    largest = 0.0
    for unit in sorted(
        (unit for unit in view.units.values() if unit.outputs), key=lambda unit: view.position(unit.outputs[0])
    ):
        for index in (index for index in unit.outputs if not view.equal[index]):
            if (values := view.plan.values(view.pair, index)) is None:
                continue
            distance = relative_distance(*values) if values[0].shape == values[1].shape else math.inf
            if largest and distance > max(_JUMP * largest, 4 * level):
                root = Root(unit, view.position(index), view.plan.tensors(view.pair, index))
                finding = _kernel.explain_large(case, view, root, values)
                summary = (
                    f"The relative error leaps here from {largest:.2g} to {distance:.2g}, "
                    "which the rounding before it does not explain."
                )
                # It outranks the rounding that came before it.
                yield _Lead(replace(finding, summary=summary, reaches_output=reaches), 0)
                return
            largest = max(largest, distance)


def _step_leads(case: Case, step_pairs: Sequence[StepPair], tainted: set, branch_missing: bool) -> Iterator[_Lead]:
    kinds: dict[tuple, list[StepPair]] = defaultdict(list)
    for step in step_pairs:
        if step.unequal:
            outputs_equal = not branch_missing and not any(pair.left in tainted for pair in step.pairs)
            kinds[outputs_equal, tuple(step.unequal), step.step].append(step)
    for (outputs_equal, unequal, _), steps in list(kinds.items())[:MAX_EXAMINED]:
        findings = [finding for finding in _explain_step(case, steps[0], outputs_equal) if finding is not None]
        for number, finding in enumerate(findings):
            downstream = (len(unequal) - len(findings)) * len(steps) if outputs_equal and not number else 0
            yield _Lead(replace(finding, downstream=downstream), _AFTER_THE_DIT + unequal.index(finding.site))


def _explain_step(case: Case, step: StepPair, outputs_equal: bool) -> Iterator[Finding | None]:
    unequal = step.unequal
    drew = step.left.event.record.drew
    if SAMPLE in unequal and (outputs_equal or not drew):
        yield _latent_rounding.explain(case, step, SAMPLE)
    if GUIDED in unequal:
        yield _cfg.explain(case, step, outputs_equal)
    if SIGMAS in unequal:
        yield _schedule.explain_sigmas(case, step)
    elif STD in unequal:
        yield _schedule.explain_std(case, step)
    if outputs_equal and unequal[0] == MEAN:
        yield _schedule.explain_mean(case, step)
    if NEXT in unequal and (not drew or (outputs_equal and unequal[0] == NEXT)):
        yield _latent_rounding.explain(case, step, NEXT)
    if outputs_equal and unequal[0] not in (SAMPLE, GUIDED, SIGMAS, STD, MEAN, NEXT):
        summary = "This tapped tensor differs, and all that was recorded before it is equal."
        yield Finding(
            cause="unknown",
            site=unequal[0],
            confidence="likely",
            summary=summary,
            fix="Tap the tensors that it is made from.",
        )


def _importance(lead: _Lead) -> tuple[bool, float]:
    return lead.finding.reaches_output is False, lead.position


def _merge(leads: list[_Lead]) -> tuple[Finding, ...]:
    """The same cause in many rows, or in many modules, is one finding."""
    alike: dict[tuple, list[Finding]] = defaultdict(list)
    for lead in sorted(leads, key=lambda lead: (*_importance(lead), lead.finding.confidence != "confirmed")):
        alike[_identity(lead.finding)].append(lead.finding)
    return tuple(
        replace(
            findings[0],
            sites=tuple(dict.fromkeys(site for finding in findings for site in finding.sites or (finding.site,))),
            downstream=sum(finding.downstream for finding in findings),
        )
        for findings in alike.values()
    )


def _identity(finding: Finding) -> tuple:
    if finding.site.startswith(("input.", "step.")):
        return finding.cause, finding.site
    if finding.cause == "kernel" and finding.settings:
        return finding.cause, *finding.settings
    if finding.cause in ("kernel", "unknown", "compute-dtype"):
        return finding.cause, "".join(character for character in finding.site if not character.isdigit())
    return finding.cause, finding.fix if finding.cause == "weight-cast" else ""
