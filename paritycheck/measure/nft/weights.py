"""Compare the weights of two calls that need not have the same inputs."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np

from paritycheck.dump.opened import Table
from paritycheck.dump.schema import Weight
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.modules.adapters import FACTORS, applies, is_bound, state_of, update, weight_values
from paritycheck.measure.modules.views import Half, ModulePair, View
from paritycheck.measure.modules.weights import same_source
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import cast, widen
from paritycheck.pairing.sites.assembly import unshard
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.sites.plan import make_plan
from paritycheck.run.ranks import Sharded
from paritycheck.run.rows import Class, DumpRow, Pair

# "merged" is the same adapter, which one side has added into its weight. "unknown" may be that, or anything else.
Outcome = Literal["same", "merged", "unknown", "differs"]


@dataclass(frozen=True)
class Agreement:
    view: View
    # The modules that have parameters on both sides, or an adapter on either, by how they compare.
    modules: dict[Outcome, list[ModulePair]] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return sum(map(len, self.modules.values()))

    @property
    def differs(self) -> bool:
        return "differs" in self.modules

    @property
    def is_shown(self) -> bool:
        return bool(self.modules) and not self.differs and "unknown" not in self.modules


class Agreements(dict[tuple, Agreement]):
    """Each two versions are compared once."""

    def of(self, left: DumpRow, right: DumpRow) -> Agreement:
        if (key := (version_of(left), version_of(right))) not in self:
            pair = unshard(Pair(left, right, Class([right])))
            plan = make_plan([pair])
            self[key] = found = Agreement(View(Group(plan, np.zeros(len(plan.sites), bool), [pair]), pair))
            for unit in found.view.units.values():
                if outcome := _outcome(unit):
                    found.modules.setdefault(outcome, []).append(unit)
        return self[key]


def version_of(row: DumpRow) -> tuple:
    """Equal for equal weights and adapters' scales, in any process. Each rank of a sharded call has a part."""
    lines = row.event.grid if isinstance(row.event, Sharded) else [[row.event]]
    return tuple(event.record.weights for line in lines for event in line), _adapters(row.event.table)


@lru_cache(maxsize=1024)
def _adapters(table: Table) -> frozenset[tuple[str, float]]:
    return frozenset((module.lora.state, module.lora.scale) for module in table.layout.modules if module.lora)


def is_cast(a: Weight, b: Weight) -> bool:
    """Whether the two are equal, or one is the other after a cast to half precision, and perhaps back."""
    wide = a.casts.get("float32"), b.casts.get("float32")
    return same_source(a, b) or wide[0] in b.round_trips.values() or wide[1] in a.round_trips.values()


def _outcome(unit: ModulePair) -> Outcome | None:
    left, right = unit.left, unit.right
    shared = {
        name: is_cast(held.facts, right.weights[name].facts)
        for name, held in left.weights.items()
        if name in right.weights and not held.facts.buffer and held.facts.shape == right.weights[name].facts.shape
    }
    own = {name: same for name, same in shared.items() if name not in FACTORS}
    if not (applies(left) or applies(right)):
        return None if not shared else "same" if all(own.values()) else "differs"
    if not (left.weights and right.weights):
        # The other side has this layer under a name that is not known.
        return "unknown"
    merged = (state_of(left) == "active") != (state_of(right) == "active")
    if not all(same for name, same in own.items() if not (merged and name == "weight")):
        return "differs"
    if is_bound(left) and is_bound(right):
        same = _same_scale(left, right) and all(shared.get(name) for name in FACTORS if name in left.weights)
        return ("merged" if merged else "same") if same or _same_update(left, right) else "differs"
    return _unstated_merge(*((left, right) if is_bound(left) else (right, left)), same_base=own.get("weight"))


def _same_scale(left: Half, right: Half) -> bool:
    ours, theirs = (half.module.lora.scale if half.module and half.module.lora else 1.0 for half in (left, right))
    return bool(np.isclose(ours, theirs, rtol=1e-6, atol=0))


def _same_update(left: Half, right: Half) -> bool:
    """A sync may multiply the scale into B."""
    if _same_scale(left, right) or (ours := update(left)) is None or (theirs := update(right)) is None:
        return False
    level = rounding_level(*(half.weights["lora_B"].facts.dtype for half in (left, right)))
    return ours.shape == theirs.shape and relative_distance(ours, theirs) <= level


def _unstated_merge(adapted: Half, plain: Half, same_base: bool | None) -> Outcome:
    if same_base:
        return "differs"
    weight, base, delta = weight_values(plain, "weight"), weight_values(adapted, "weight"), update(adapted)
    if weight is None or base is None or delta is None or not weight.shape == base.shape == delta.shape:
        return "unknown"
    # A merge may round its product and its sum, so it errs by a few times what rounding the exact sum does.
    exact = widen(base) + delta
    rounding = np.linalg.norm(widen(cast(exact, weight.dtype.name)) - exact)
    allowed = 3 * rounding + rounding_level(weight.dtype.name) * np.linalg.norm(delta)
    return "merged" if np.linalg.norm(widen(weight) - exact) <= allowed else "differs"
