"""Find the causes of what differs in one row, from its inputs to its output."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paritycheck.comparator.causes import (
    batch_shape,
    input_cast,
    input_value,
    kernel,
    lora,
    padding,
    randomness,
    replicas,
    schedule,
    weights,
)
from paritycheck.comparator.causes import compute_dtype as compute_dtype_module
from paritycheck.comparator.diagnosis.leads import AFTER_THE_DIT, BEFORE_THE_DIT, Lead
from paritycheck.comparator.evidence.case import (
    Case,
    compute_dtype,
    load_both,
    rounding_level,
    size_of,
    within_rounding,
)
from paritycheck.comparator.evidence.roots import Root, find_roots, is_affected, output_differs, spreads, unequal_inputs
from paritycheck.comparator.evidence.views import Unit, View
from paritycheck.numerics.casts import relative_distance
from paritycheck.result import Finding

# How many times larger than all before it a difference must be, to be more than their consequence.
_JUMP = 30


def examine_row(case: Case, view: View) -> list[Lead]:
    reaches = output_differs(view)
    model = compute_dtype_module.explain_model(case, view)
    leads = [Lead.of(model, BEFORE_THE_DIT, reaches)] if model else []
    leads += _inputs(case, view, reaches, other_dtype=model is not None)
    explained = set()
    for unit, finding in _weights_and_settings(case, view):
        # Under another compute dtype every weight is another cast; that is the same finding.
        if not (model and finding.cause == "weight-cast"):
            explained.add(unit.path)
            leads.append(Lead.of(finding, unit.exited or unit.entered or AFTER_THE_DIT - 1, reaches))
    leads += [Lead.of(finding, 0, reaches) for finding in replicas.explain(case, view, explained)]
    if model is not None:
        return leads
    roots = list(find_roots(view, explained))
    if roots and (mask := padding.explain_lone_mask(case, view)) is not None:
        leads.append(Lead.of(mask, 0, reaches))
        roots = [root for root in roots if root.unit in view.leaves]
    known = {lead.finding.site for lead in leads}
    for root in (root for root in roots if root.site not in known):
        leads.append(
            Lead.of(_explain_root(case, view, root), root.position, reaches and spreads(view, root.tensors[0]))
        )
    if leads and all(lead.finding.cause in ("kernel", "batch-shape") for lead in leads):
        leads += _jump(case, view, reaches)
    return leads or [_unexplained(case, view, reaches)]


def _inputs(case: Case, view: View, reaches: bool, other_dtype: bool) -> Iterator[Lead]:
    dtypes = compute_dtype(view.pair.left), compute_dtype(view.pair.right)
    for index in unequal_inputs(view):
        ours, theirs = view.plan.tensors(view.pair, index)
        finding = (
            input_cast.explain(case, view, index)
            or padding.explain(case, view, index)
            or input_value.explain_borrowed(case, view, index)
            or schedule.explain_timestep(case, view, index)
            or input_value.explain(case, view, index)
        )
        if not (other_dtype and finding.cause == "input-cast" and (ours.dtype, theirs.dtype) == dtypes):
            yield Lead.of(finding, view.position(index), reaches and spreads(view, ours))


def _weights_and_settings(case: Case, view: View) -> Iterator[tuple[Unit, Finding]]:
    """Causes that show without equal inputs, and so also behind other faults."""
    for unit in view.units.values():
        if is_affected(view, unit):
            findings = (
                lora.explain(case, view, unit) or weights.explain(case, view, unit),
                randomness.explain_dropout(case, unit),
                kernel.explain_settings(case, unit),
            )
            yield from ((unit, finding) for finding in findings if finding is not None)


def _unexplained(case: Case, view: View, reaches: bool) -> Lead:
    index = int(np.argmin(view.equal))
    values = view.plan.values(view.pair, index)
    finding = Finding(
        cause="unknown",
        site=view.plan.sites[index],
        confidence="likely",
        summary="This is the first site that differs, and nothing recorded before it says why.",
        fix="Record the modules before it, without --sites.",
        evidence=size_of(*values) if values else (),
        capture=None if values else case.capture,
    )
    return Lead.of(finding, view.position(index), reaches)


def _explain_root(case: Case, view: View, root: Root) -> Finding:
    if (finding := compute_dtype_module.explain(case, view, root)) is not None:
        return finding
    values = load_both(root.tensors)
    rows = view.pair.left, view.pair.right
    flags = [row.event.layout.flags for row in rows]
    # TF32 has the mantissa of fp16.
    reduced = any(
        one.get("tf32_matmul") or one.get("tf32_conv") or one.get("fp32_matmul", "ieee") != "ieee" for one in flags
    )
    if values is not None and not within_rounding(*values, compute_dtype(rows[0]), "float16" if reduced else None):
        return randomness.explain(case, view, root) or kernel.explain_large(case, view, root, values)
    if values is None and (finding := randomness.explain(case, view, root)) is not None:
        return finding
    if (finding := batch_shape.explain(case, view, root)) is not None:
        return replace(
            finding, evidence=kernel.evidence(case, view, root, values), capture=None if values else case.capture
        )
    return kernel.explain(case, view, root, values)


def _jump(case: Case, view: View, reaches: bool) -> Iterator[Lead]:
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
                finding = kernel.explain_large(case, view, root, values)
                summary = (
                    f"The relative error leaps here from {largest:.2g} to {distance:.2g}, "
                    "which the rounding before it does not explain."
                )
                # It outranks the rounding that came before it.
                yield Lead.of(replace(finding, summary=summary), 0, reaches)
                return
            largest = max(largest, distance)
