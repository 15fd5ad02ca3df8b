"""randomness: active dropout, or other use of the random generator inside the DiT."""

from paritycheck.dump.schema import as_number
from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.symptoms import ModuleSettings, Symptom, UnequalRoot
from paritycheck.measure.modules.views import Half, ModulePair, View
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case ModuleSettings(unit):
            return _dropout(case, unit)
        case UnequalRoot(view, root) if symptom.beyond_rounding or symptom.values is None:
            return _other_draws(case, view, root)
    return None


def _dropout(case: Case, unit: ModulePair) -> Finding | None:
    for side, half in enumerate((unit.left, unit.right)):
        if rate := _active_rate(half):
            summary = f"Dropout is active in the {case.who[side]}'s module, with p = {rate:g}."
            fix = f"Call eval() on the {case.who[side]}'s model, or set its dropout and its lora_dropout to 0."
            settings = case.settings({"lora.dropout": "0"} if half.module and half.module.lora else {})
            return Finding(
                cause="randomness", site=unit.path, confidence="confirmed", summary=summary, fix=fix, settings=settings
            )
    return None


def _active_rate(half: Half) -> float:
    if half.module is None or half.module.settings.get("training") is False:
        return 0.0
    if (lora := half.module.lora) is not None:
        b = half.weights.get("lora_B")
        return lora.dropout if lora.state == "active" and not (b and b.facts.zero) and half.row.record.used_rng else 0.0
    rate = half.module.settings.get("p") if "Dropout" in half.class_name else None
    return as_number(rate) or 0.0


def _other_draws(case: Case, view: View, root: Root) -> Finding | None:
    users = [name for name, row in zip(case.sides, view.pair, strict=True) if row.record.used_rng]
    # Where dropout accounts for the draws, they say nothing about this module.
    if not users or any(_active_rate(half) for unit in view.units.values() for half in (unit.left, unit.right)):
        return None
    summary = f"It differs on equal inputs and weights, and the {' and '.join(users)} call drew random numbers."
    return Finding(
        cause="randomness",
        site=root.site,
        confidence="likely",
        summary=summary,
        fix="Remove the noise from the DiT's forward.",
    )


RULE = Rule(
    id="randomness",
    title="Dropout is active, or a call drew random numbers.",
    evidence="The dump records each dropout's rate, in the model and in LoRA, and whether a call used torch's "
    "generator.",
    fix="Set dropout to 0, or call `eval()`.",
    explains={190: explain},
)
