"""The causes, in the order in which they are asked. The first that explains a symptom is its finding."""

from collections.abc import Callable
from dataclasses import replace

from paritycheck.explain.switches import name_switches
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import Symptom
from paritycheck.result import Finding
from paritycheck.rules.forward import batch_shape, compute_dtype, kernel, randomness, replicas, skipped, unknown
from paritycheck.rules.inputs import input_cast, input_value, mixed_rows, padding, token_order
from paritycheck.rules.step import cfg, latent_rounding, log_prob, schedule
from paritycheck.rules.weights import (
    lora_merge,
    lora_missing,
    lora_scale,
    stale_cache,
    weight_cast,
    weight_layout,
    weight_value,
)

CAUSES: tuple[Callable[[Case, Symptom], Finding | None], ...] = (
    input_cast.explain,
    padding.explain,
    mixed_rows.explain,
    cfg.explain,
    schedule.explain,
    latent_rounding.explain,
    log_prob.explain,
    token_order.explain,
    input_value.explain,
    compute_dtype.explain,
    lora_missing.explain,
    lora_scale.explain,
    lora_merge.explain,
    weight_cast.explain,
    weight_layout.explain,
    weight_value.explain,
    stale_cache.explain,
    skipped.explain,
    randomness.explain,
    replicas.explain,
    batch_shape.explain,
    kernel.explain,
    unknown.explain,
)


def explain(case: Case, symptom: Symptom) -> Finding | None:
    finding = next(filter(None, (cause(case, symptom) for cause in CAUSES)), None)
    return finding and _with_recipe_keys(case, name_switches(case, symptom, finding))


def _with_recipe_keys(case: Case, finding: Finding) -> Finding:
    flags = " ".join(f"--set {key}={value}" for key, value in finding.settings.items())
    return (
        replace(finding, fix=f"{finding.fix} For this recipe, give {flags}.") if flags and case.is_recipe else finding
    )
