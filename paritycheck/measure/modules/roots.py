"""Tell roots from symptoms: find where a difference arises that nothing before it accounts for."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from paritycheck.dump.opened import Stored
from paritycheck.dump.sites import (
    OUTPUT,
    is_input,
    parent_of,
)
from paritycheck.measure.modules.views import ModulePair, View

MODEL = "model"


@dataclass(frozen=True)
class Root:
    """A module whose inputs are equal, and which makes something unequal."""

    unit: ModulePair
    position: int
    # The first unequal tensors: the module's output, or what it hands to `child`.
    tensors: tuple[Stored, Stored]
    # Set when the difference arises in the module's own work, before this child runs.
    child: str | None = None

    @property
    def site(self) -> str:
        return self.unit.path or (MODEL if self.child else OUTPUT)


def unequal_inputs(view: View) -> list[int]:
    return [index for index, site in enumerate(view.plan.sites) if is_input(site) and not view.equal[index]]


def output_differs(view: View) -> bool:
    return view.differs(view.units[""])


def spreads(view: View, tensor: Stored) -> bool:
    """False when every leaf that takes this left tensor gives equal outputs all the same."""
    takers = [
        leaf for leaf in view.leaves if any(taken.digest == tensor.digest for _, taken in leaf.left.arguments.values())
    ]
    return not takers or any(map(view.differs, takers))


def is_affected(view: View, unit: ModulePair) -> bool:
    """Whether the module's output differs, or where it has none to compare, that of the module around it."""
    return view.differs(unit if unit.outputs or not unit.path else next(view.ancestors(unit.path)))


def find_roots(view: View, explained: Collection[str]) -> Iterator[Root]:
    """Roots inside the DiT, given the modules whose weights or settings are already known to differ."""
    dirty_inputs = any(spreads(view, view.plan.tensors(view.pair, i)[0]) for i in unequal_inputs(view))
    # For each module, the position of the first unequal thing that was made inside it.
    dirt: dict[str, int] = {}

    def soil(path: str, position: int) -> None:
        for parent in view.ancestors(path):
            dirt[parent.path] = min(dirt.get(parent.path, position), position)

    for path in explained:
        unit = view.units[path]
        if not unit.outputs:
            soil(path, unit.entered or 0)

    def origin(unit: ModulePair) -> tuple[ModulePair, ModulePair] | None:
        """The parent whose own work made this module's inputs differ, and its child on the way; None if none did."""
        for parent in view.ancestors(unit.path):
            if parent.path in dirt and dirt[parent.path] < (unit.exited or 0):
                return None
            if not parent.path:
                return None if dirty_inputs else (parent, unit)
            if not parent.unequal_arguments and (parent.all_arguments_known or origin(parent) is not None):
                return parent, unit
            unit = parent
        return None

    differing = [unit for unit in view.units.values() if unit.outputs and view.differs(unit)]
    for unit in sorted(differing, key=lambda unit: view.position(unit.outputs[0])):
        index = next(index for index in unit.outputs if not view.equal[index])
        position, own = view.position(index), view.plan.tensors(view.pair, index)
        # A module's own weights do not account for what it is given.
        if unit.path not in dirt and (unit.path not in explained or (unit.path and unit.unequal_arguments)):
            if not unit.path:
                if not dirty_inputs:
                    yield Root(unit, position, own)
            elif not unit.unequal_arguments:
                if (unit.arguments and unit.all_arguments_known) or origin(unit) is not None:
                    yield Root(unit, position, own)
            elif (found := origin(unit)) is not None and found[0].path not in explained:
                parent, child = found
                name, left, right = (child.unequal_arguments or unit.unequal_arguments)[0]
                yield Root(
                    _innermost(view, parent, child),
                    child.entered or position,
                    (left, right),
                    child=f"{child.path}{name}",
                )
        soil(unit.path, position)


def _innermost(view: View, parent: ModulePair, child: ModulePair) -> ModulePair:
    """Narrow the parent to a module whose output is not compared, where an equal site inside it came first."""
    path = parent_of(child.path)
    while len(path) > len(parent.path):
        earlier = (u for u in view.leaves if u.path.startswith(f"{path}.") and (u.exited or 0) < (child.entered or 0))
        if path in view.units and view.units[path].exited is not None and any(earlier):
            return view.units[path]
        path = parent_of(path)
    return parent
