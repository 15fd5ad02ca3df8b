"""A pair seen module by module: what each took, held and gave on both sides."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from paritycheck.dump.fingerprints import digest_array
from paritycheck.dump.opened import Folder, Stored
from paritycheck.dump.schema import Module, Slot, Weight
from paritycheck.dump.sites import (
    parent_of,
    within_module,
)
from paritycheck.numerics.dtypes import cast, is_float
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.sites.plan import Plan, Rename
from paritycheck.run.joining import join
from paritycheck.run.rows import DumpRow, Pair


@dataclass(frozen=True)
class Held:
    """A weight, with the process that has its values."""

    facts: Weight
    folder: Folder
    # Under sharding, the ranks on which it differs from the other side's.
    ranks: str = ""

    @property
    def tensor(self) -> Stored:
        return self.folder.stored(self.facts)


@dataclass
class Half:
    """One side of a module."""

    row: DumpRow
    module: Module | None = None
    arguments: dict[str, tuple[Slot, Stored]] = field(default_factory=dict)
    ops: list[tuple[Slot, Stored]] = field(default_factory=list)
    weights: dict[str, Held] = field(default_factory=dict)
    outputs: list[Stored] = field(default_factory=list)

    @property
    def class_name(self) -> str:
        return self.module.cls.rpartition(".")[2] if self.module else ""

    @property
    def autocast(self) -> str | None:
        """The dtype that autocast gave this module's weights. An output of another shows that it was off here."""
        dtype = self.row.record.autocast
        return dtype if self.is_matmul and all(output.dtype == dtype for output in self.outputs[:1]) else None

    @property
    def is_matmul(self) -> bool:
        """Autocast casts this module's input and weights, whatever their dtypes."""
        return "Linear" in self.class_name or "Conv" in self.class_name or bool(self.module and self.module.lora)


@dataclass
class ModulePair:
    """A module on both sides. The DiT itself has the empty path."""

    path: str
    left: Half
    right: Half
    # Slot positions on the left, for the order of execution.
    entered: int | None = None
    exited: int | None = None
    # Indices of the plan's sites that are this module's outputs.
    outputs: list[int] = field(default_factory=list)

    @cached_property
    def arguments(self) -> list[tuple[str, Stored, Stored]]:
        """The arguments that both sides evidently share."""
        ours, theirs = self.left.arguments, self.right.arguments
        names = {name: name for name in ours if name in theirs}
        first, other = next(iter(ours), None), next(iter(theirs), None)
        if first is not None and other is not None and first not in theirs and other not in ours:
            names = {first: other} | names
        same_class = self.left.module and self.right.module and self.left.module.cls == self.right.module.cls
        pairs = [(name, ours[name][1], theirs[partner][1]) for name, partner in names.items()]
        if same_class:
            return pairs
        flattened = [
            (n, a, b) for n, a, b in pairs if len(a.shape) != len(b.shape) and math.prod(a.shape) == math.prod(b.shape)
        ]
        return [
            (n, a, dataclasses.replace(b, shape=a.shape))
            for n, a, b in pairs
            if a.shape == b.shape or (n, a, b) in flattened
        ]

    @property
    def all_arguments_known(self) -> bool:
        return len(self.arguments) == len(self.left.arguments) == len(self.right.arguments)

    @property
    def unequal_arguments(self) -> list[tuple[str, Stored, Stored]]:
        return [(name, a, b) for name, a, b in self.arguments if not a.equals(b)]


class View:
    def __init__(self, group: Group, pair: Pair) -> None:
        self.plan: Plan = group.plan
        self.equal = group.equal
        self.pair = pair
        self.units: dict[str, ModulePair] = {}
        self._unit("")
        for side, row in enumerate((pair.left, pair.right)):
            self._add_side(side, row, self.plan.renames[side])
        self._add_weights()
        slots = pair.left.event.layout.slots
        for index, slot_index in enumerate(self.plan.slots[:, 0].tolist()):
            if slots[slot_index].role == "output":
                self._unit(self.plan.renames[0](slots[slot_index].module)).outputs.append(index)

    def position(self, index: int) -> int:
        return int(self.plan.slots[index, 0])

    def differs(self, unit: ModulePair) -> bool:
        return not self.equal[unit.outputs].all()

    def ancestors(self, path: str) -> Iterator[ModulePair]:
        """The enclosing modules whose outputs are compared, innermost first, ending with the DiT."""
        while path:
            path = parent_of(path)
            if not path or (path in self.units and self.units[path].outputs):
                yield self.units[path]

    @cached_property
    def leaves(self) -> list[ModulePair]:
        judged = [unit for unit in self.units.values() if unit.outputs]
        parents = {parent.path for unit in judged for parent in self.ancestors(unit.path)}
        return [unit for unit in judged if unit.path not in parents]

    def _unit(self, path: str) -> ModulePair:
        if path not in self.units:
            self.units[path] = ModulePair(path, Half(self.pair.left), Half(self.pair.right))
        return self.units[path]

    def _half(self, side: int, path: str) -> Half:
        return self._unit(path).right if side else self._unit(path).left

    def _add_side(self, side: int, row: DumpRow, rename: Rename) -> None:
        layout = row.event.layout
        for module in layout.modules:
            self._half(side, rename(module.path)).module = module
        for index, slot in enumerate(layout.slots):
            unit, half = self._unit(rename(slot.module)), self._half(side, rename(slot.module))
            if slot.role == "argument":
                name = within_module(slot.site, slot.module)
                # Of the two slots of a tensor that may or may not hold rows, the split one is this row's.
                if name not in half.arguments or slot.split:
                    half.arguments[name] = slot, row.event.tensor(row.index, index)
            elif slot.role == "output":
                half.outputs.append(row.event.tensor(row.index, index))
            elif slot.role == "op":
                half.ops.append((slot, row.event.tensor(row.index, index)))
            if side == 0:
                unit.entered = index if unit.entered is None else unit.entered
                unit.exited = index if slot.role == "output" else unit.exited

    def _add_weights(self) -> None:
        rows = self.pair.left, self.pair.right
        grids = [_weight_grids(row, rename) for row, rename in zip(rows, self.plan.renames, strict=True)]
        for side, row in enumerate(rows):
            for (path, name), grid in grids[side].items():
                held: Held | None = grid[0][0]
                if isinstance(row.event, Assembled) and (path, name) in grids[1 - side]:
                    held = _whole_weight(row.event, grid, grids[1 - side][path, name][0][0])
                if held is not None:
                    self._half(side, path).weights[name] = held


def _weight_grids(row: DumpRow, rename: Rename) -> dict[tuple[str, str], list[list[Held]]]:
    events = row.event.grid if isinstance(row.event, Assembled) else [[row.event]]
    grids: dict[tuple[str, str], list[list[Held]]] = defaultdict(lambda: [[] for _ in events])
    for place, line in enumerate(events):
        for event in line:
            for weight in event.folder.weights(event.record.weights):
                grids[rename(weight.module), weight.name][place].append(Held(weight, event.folder))
    return {key: grid for key, grid in grids.items() if all(len(line) == len(events[0]) for line in grid)}


def _whole_weight(event: Assembled, grid: list[list[Held]], reference: Held) -> Held | None:
    joined = join([[held.tensor for held in line] for line in grid], reference.tensor, event.segments)
    if joined is None:
        return None
    tensor, ranks = joined.tensor, event.ranks(joined.suspects)
    for held in (held for line in grid for held in line):
        if held.tensor.equals(tensor):
            return Held(held.facts, held.folder, ranks)
    values = tensor.load()
    dtypes = ("float32", "bfloat16", "float16") if values is not None and is_float(tensor.dtype) else ()
    casts = {dtype: f"{digest_array(cast(values, dtype)):016x}" for dtype in dtypes if values is not None}
    zero = all(held.facts.zero for line in grid for held in line)
    facts = replace(
        grid[0][0].facts,
        shape=tensor.shape,
        digest=f"{tensor.digest:016x}",
        casts=casts,
        round_trips={},
        zero=zero,
        unordered=None,
    )
    return Held(facts, tensor.folder, ranks)
