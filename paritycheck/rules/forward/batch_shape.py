"""batch-shape: the same row rounds differently in a batch of another size."""

from paritycheck.measure.case import Case
from paritycheck.measure.modules.circumstances import root_evidence
from paritycheck.measure.modules.symptoms import (
    Symptom,
    UnequalRoot,
)
from paritycheck.measure.modules.views import Half
from paritycheck.pairing.branches import is_joint
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import rows_of


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalRoot) or (symptom.beyond_rounding):
        return None
    view, root = symptom.view, symptom.root
    left, right = view.pair.left, view.pair.right
    sizes = _batch(root.unit.left), _batch(root.unit.right)
    classes = root.unit.left.class_name, root.unit.right.class_name
    # Norms and activations work on each row alone; only products are blocked by the batch.
    elementwise = root.unit in view.leaves and any(word in classes[0] for word in ("Norm", "SiLU", "Dropout"))
    if sizes[0] == sizes[1] or elementwise:
        return None
    settings = {}
    if left.record.batch != right.record.batch:
        joint = [is_joint(row.record.batch, rows_of([row.event])) for row in (left, right)]
        settings = {"train.cfg": "joint" if joint[1] else "split"} if joint[0] != joint[1] else {}
        samples = [row.record.batch // (1 + both) for row, both in zip((left, right), joint, strict=True)]
        settings |= {"train.micro_batch": str(samples[1])} if samples[0] != samples[1] else {}
        branches = "both branches in one call" if joint[1] else "a call for each branch"
        fix = (
            f"Call the {case.who[0]}'s DiT with a batch of {right.record.batch}, as the "
            f"{case.who[1]} does. With guidance, use {branches}. Or use batch-invariant kernels."
        )
    else:
        fix = (
            "One side broadcasts the prompt's embedding over the batch. Repeat it for each sample on both sides, or "
            "run one sample in each request and each call."
        )
    return Finding(
        cause="batch-shape",
        site=root.site,
        confidence="likely",
        summary=(
            "Equal inputs and weights, in a batch of another size: "
            f"{case.both(*sizes)}. The kernel sums in another order."
        ),
        fix=fix,
        evidence=root_evidence(case, view, root, symptom.values),
        settings=case.settings(settings),
        capture=None if symptom.values else case.capture,
    )


def _batch(half: Half) -> int:
    """The rows that this module ran on: one, if its input was broadcast."""
    first = next(iter(half.arguments.values()), None)
    return 1 if first is not None and not first[0].split else half.row.record.batch


RULE = Rule(
    id="batch-shape",
    title="The last bits differ because the batches have different sizes.",
    evidence="A module has equal inputs and weights, and its matrix products run on another number of rows. One "
    "side may also broadcast the prompt's embedding.",
    healthy="This is rounding. `--accept rounding` passes it once a replay shows that no fault hides behind it.",
    fix="Use the rollout's batch size, and batch the branches of guidance as it does.",
    explains={210: explain},
)
