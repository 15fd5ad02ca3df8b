"""kernel: equal inputs and weights, and yet another output."""

from paritycheck.dump.schema import Module, as_number
from paritycheck.measure.case import Case, autocast_fix
from paritycheck.measure.modules.circumstances import Values, opening, root_evidence
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.symptoms import ModuleSettings, Symptom, UnequalRoot
from paritycheck.measure.modules.views import ModulePair, View
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule


def explain(case: Case, symptom: Symptom) -> Finding | None:
    match symptom:
        case ModuleSettings(unit):
            return _other_settings(case, unit)
        case UnequalRoot(view, root) if not symptom.beyond_rounding:
            return _other_rounding(case, view, root, symptom.values)
    return None


def _other_rounding(case: Case, view: View, root: Root, values: Values) -> Finding:
    """For a difference no larger than rounding, or of unknown size."""
    left, right = view.pair.left, view.pair.right
    sharded = [
        (side, row.event) for side, row in zip(case.who, (left, right), strict=True) if isinstance(row.event, Assembled)
    ]
    size = ", by an amount that rounding could make" if values else ". The dump has no values to say by how much"
    summary = f"{opening(view, root)}{size}."
    fix = "Use one implementation of this module on both sides, and the same settings."
    settings = {}
    if sharded and (
        root.unit.left.is_matmul or root.child or root.unit not in view.leaves or "TP" in root.unit.right.class_name
    ):
        side, event = sharded[-1]
        count = len(event.grid) * len(event.grid[0])
        summary += (
            f" The {side} shards this call over {count} ranks, and sharding itself changes the order of its sums."
        )
        fix = "Shard both sides alike, or neither; otherwise judge it with `compare --accept rounding`."
        settings = {
            key: "1"
            for key, axis in (("engine.tp_size", "tp"), ("engine.ulysses_degree", "sp"))
            if axis in right.event.layout.parallel
        }
    elif (left.record.autocast is None) != (right.record.autocast is None):
        fix = autocast_fix(case, right)
        settings = {"autocast": str(right.record.autocast is not None).lower()}
    return Finding(
        cause="kernel",
        site=root.site,
        confidence="likely",
        summary=summary,
        fix=fix,
        evidence=root_evidence(case, view, root, values),
        settings=case.settings(settings),
        capture=None if values else case.capture,
    )


def _other_settings(case: Case, unit: ModulePair) -> Finding | None:
    """Settings that change the arithmetic outright, and so need no equal inputs to be believed."""
    if unit.left.module is None or unit.right.module is None:
        return None
    ours, theirs = (
        {**half.settings, "eps": eps} if (eps := _epsilon(half)) else half.settings
        for half in (unit.left.module, unit.right.module)
    )
    for name in ("eps", "approximate"):
        if name in ours and name in theirs and ours[name] != theirs[name]:
            summary = f"The module's {name} differs: {case.both(ours[name], theirs[name])}."
            fix = f"Set {name} to {theirs[name]} in the {case.who[0]}'s module, as the {case.who[1]} has it."
            return Finding(cause="kernel", site=unit.path, confidence="confirmed", summary=summary, fix=fix)
    return None


def _epsilon(module: Module) -> float | None:
    return as_number(module.settings.get("eps", module.settings.get("variance_epsilon")))


RULE = Rule(
    id="kernel",
    title="On equal inputs and weights, another implementation gives other last bits, or a setting such as eps "
    "differs.",
    evidence="The difference is within twice the dtype's epsilon of the tensor's norm, or within 2e-5 in fp32. The "
    "finding lists the settings, strides, threads and backends that differ. `dump --values all --ops "
    "MODULE` names the first operator that differs.",
    healthy="On a GPU nearly every pair differs in this way. `--accept rounding` passes it once a replay shows "
    "that no fault hides behind it.",
    fix="Use one implementation on both sides, or accept rounding.",
    explains={220: explain},
)
