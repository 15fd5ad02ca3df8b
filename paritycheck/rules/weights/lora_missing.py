"""lora-missing: one side applies an adapter that the other lacks."""

from paritycheck.measure.case import Case
from paritycheck.measure.modules.adapters import FACTORS, is_adapted, is_bound
from paritycheck.measure.modules.history import last_held
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.views import Half, ModulePair, View
from paritycheck.measure.modules.weights import differing
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights) or not is_adapted(symptom.unit):
        return None
    view, unit = symptom.view, symptom.unit
    if (finding := _zero_on_one_side(case, view, unit)) is not None:
        return finding
    # Other base weights on the side with no adapter are what a merge before the sync looks like.
    if (is_bound(unit.left) and is_bound(unit.right)) or differing(unit, ["weight"]):
        return None
    has = int(is_bound(unit.right))
    return Finding(
        cause="lora-missing",
        site=unit.path,
        confidence="confirmed",
        summary=(
            f"The {case.who[has]}'s layer applies a LoRA adapter, "
            f"and the {case.who[1 - has]}'s layer has none.{_extent(view, has)}"
        ),
        fix=f"Load the adapter into the {case.who[1 - has]}'s model, and into each of its target_modules.",
        settings=case.settings({"lora.sync": "dynamic"} if has == 0 else {}),
    )


def _extent(view: View, has: int) -> str:
    """In how many of the layers that one side adapts the other side's adapter works, if in any."""

    def works(half: Half) -> bool:
        return is_bound(half) and not any(half.weights[name].facts.zero for name in FACTORS if name in half.weights)

    layers = [(unit.left, unit.right) for unit in view.units.values() if works((unit.left, unit.right)[has])]
    bound = sum(works(halves[1 - has]) for halves in layers)
    return f" The adapter is partly bound: it works in {bound} of {len(layers)} layers." * bool(bound)


def _zero_on_one_side(case: Case, view: View, unit: ModulePair) -> Finding | None:
    """A factor that was never loaded keeps its zeros. If the other side began with them too, it is stale instead."""
    for name in (name for name in reversed(FACTORS) if name in unit.left.weights and name in unit.right.weights):
        zero = [half.weights[name].facts.zero for half in (unit.left, unit.right)]
        if (
            zero[0] != zero[1]
            and last_held(unit.left.row, unit.left.weights[name].facts, unit.right.weights[name].facts) is None
        ):
            return Finding(
                cause="lora-missing",
                site=unit.path,
                confidence="confirmed",
                summary=f"The {case.who[zero[1]]}'s {name} is all zeros, so its adapter does nothing in this layer."
                + _extent(view, int(zero[0])),
                fix=f"Load the adapter into the {case.who[zero[1]]}'s model, and check that the sync sends {name} "
                "of every target module, under the name that the receiver expects.",
            )
    return None


RULE = Rule(
    id="lora-missing",
    title="One side has no adapter in some layers, or one of its two matrices is all zeros.",
    evidence="The dump records each layer's adapter, its state, and whether its matrices are zero.",
    fix="Load the adapter into every target module.",
    explains={110: explain},
)
