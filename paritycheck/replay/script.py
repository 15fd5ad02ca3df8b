"""What a replay takes from one pair of rows: the inputs, the weights, and the tensors that both sides captured."""

import ast
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paritycheck.dump import sites
from paritycheck.dump.opened import Stored
from paritycheck.dump.schema import Layout, Module
from paritycheck.measure.dtypes import compute_dtype
from paritycheck.measure.modules.views import Half, View
from paritycheck.measure.modules.weights import used_as
from paritycheck.numerics.devices import Product, reduced_products
from paritycheck.numerics.dtypes import epsilon
from paritycheck.replay.weights import Weights
from paritycheck.run.rows import DumpRow


class ValuesMissing(Exception):
    """The dump has only the digest of a tensor that the replay needs."""


@dataclass(frozen=True)
class Point:
    """A tensor that both sides captured inside the DiT: a module's argument or its output."""

    tensors: tuple[Stored, Stored]
    # False for an argument of modules of two classes, which may share its name and not its meaning.
    certain: bool = True


@dataclass(frozen=True)
class Part:
    """One module, as a side's replay runs it."""

    module: Module | None
    # Each weight, with the dtype that the arithmetic saw it in.
    weights: dict[str, tuple[Stored, str]]


@dataclass(frozen=True)
class Script:
    view: View
    # By the trainer's site names.
    points: dict[str, Point]
    # For each side, by the trainer's module paths.
    parts: tuple[dict[str, Part], dict[str, Part]]
    # The coarsest precision that either side computes in.
    dtype: str
    # In fp32, the kinds of product that a side's switches let run in less, as TF32 does.
    reduced: dict[Product, str]
    # Whether a timestep that one side rounds within the model is let pass, whatever that leads to.
    rounds_scalars: bool

    @property
    def row(self) -> DumpRow:
        return self.view.pair.left

    @property
    def layout(self) -> Layout:
        return self.row.event.layout


def script_of(view: View, unlike: Collection[str], kinds: Collection[str], weights: Weights) -> Script:
    """Both sides are replayed on the trainer's weights, except at the modules that are known to be `unlike`.

    Where the right side's own are nowhere to be had, as after a merge, the trainer's stand in: that excuses nothing.
    """
    ours = {path: _part(unit.left) for path, unit in view.units.items() if unit.left.module}
    theirs = {path: _part(view.units[path].right) for path in unlike if path in ours and _stands_in(view, path)}
    theirs = {
        path: part
        for path, part in theirs.items()
        if all(
            held.kept or weights.find(held, f"{path}.{name}") is not None for name, (held, _) in part.weights.items()
        )
    }
    rows = view.pair.left, view.pair.right
    dtype = max(map(_precision, rows), key=epsilon)
    reduced = reduced_products(*(row.event.layout.flags for row in rows)) if dtype == "float32" else {}
    return Script(view, _points(view), (ours, ours | theirs), dtype, reduced, "compute-dtype" in kinds)


def _part(half: Half) -> Part:
    return Part(half.module, {name: (held.tensor, used_as(half, name)[0]) for name, held in half.weights.items()})


def _stands_in(view: View, path: str) -> bool:
    """Whether the right side's weights fit the trainer's module."""
    unit = view.units[path]
    ours, theirs = (
        {name: held.facts.shape for name, held in half.weights.items() if not name.startswith("lora_")}
        for half in (unit.left, unit.right)
    )
    return unit.right.module is not None and ours.items() <= theirs.items()


def _precision(row: DumpRow) -> str:
    dtype = compute_dtype(row) or row.latent.dtype
    return dtype if dtype in ("bfloat16", "float16") else "float32"


def _points(view: View) -> dict[str, Point]:
    plan, pair, points = view.plan, view.pair, {}
    calls = [
        _calls(row.event.layout, rename) for row, rename in zip((pair.left, pair.right), plan.renames, strict=True)
    ]
    for path, unit in view.units.items():
        # Where one side calls a module more often, as on chunks of tokens, its calls do not correspond.
        if not unit.outputs or (path and calls[0][path] != calls[1][path]):
            continue
        for index in (index for index in unit.outputs if plan.same_shape[index]):
            points[plan.sites[index]] = Point(plan.tensors(pair, index))
        certain = unit.left.is_matmul or _one_class(view, path)
        for name, ours, theirs in unit.arguments:
            if ours.shape == theirs.shape:
                points[_as_rebuilt(path + name, unit.left)] = Point((ours, theirs), certain)
    return points


def _as_rebuilt(site: str, half: Half) -> str:
    """The rebuilt model has the bare layer where the trainer had a LoRA wrapper, whose input has another name."""
    wrapped = half.module is not None and half.module.lora is not None
    return sites.argument_site(site.rpartition("(")[0], "input") if wrapped else site


def _one_class(view: View, path: str) -> bool:
    ours, theirs = view.units[path].left.module, view.units[path].right.module
    return ours is not None and theirs is not None and ours.cls == theirs.cls


def _calls(layout: Layout, rename: Any) -> Counter[str]:
    """How often each module was called."""
    counts: Counter[str] = Counter()
    for slot in layout.slots:
        if slot.role == "output" and slot.module:
            path = rename(slot.module)
            while sites.within_module(slot.site, slot.module).startswith(sites.repeated_site("", counts[path] + 1)):
                counts[path] += 1
    return counts


def input_readings(script: Script) -> list[dict[str, Stored]]:
    """The trainer's inputs by argument. A tensor that may or may not hold rows gives two readings, the whole first."""
    slots: dict[str, list[Stored]] = defaultdict(list)
    for index, slot in enumerate(script.layout.slots):
        if slot.role == "input":
            slots[slot.site].append(script.row.event.tensor(script.row.index, index))
    whole, split = ({site: found[end] for site, found in slots.items()} for end in (0, -1))
    return [whole] if whole == split else [whole, split]


def plain_arguments(row: DumpRow) -> dict[str, Any]:
    """The call's arguments that are not tensors, as a batch of this row alone would have them."""
    arguments = {}
    for name, recorded in row.event.layout.arguments.items():
        value = setting_value(recorded)
        if isinstance(value, list) and len(value) == row.record.batch:
            value = [value[row.position]]
        arguments[name] = value
    return arguments


def setting_value(recorded: object) -> Any:
    """A dump holds a list as its text."""
    if isinstance(recorded, str) and recorded.startswith("["):
        try:
            return ast.literal_eval(recorded)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            return recorded
    return recorded
