"""kernel and unknown: equal inputs and weights, and yet another output."""

from collections.abc import Iterator

import numpy as np

from paritycheck.comparator.evidence.case import Case, size_of
from paritycheck.comparator.evidence.replay import epsilon_of, nearer_side, rounding_orders
from paritycheck.comparator.evidence.roots import Root
from paritycheck.comparator.evidence.views import Unit, View
from paritycheck.comparator.matching.assembly import Assembled
from paritycheck.numerics.casts import relate, relative_distance
from paritycheck.numerics.dtypes import short
from paritycheck.result import Finding

Values = tuple[np.ndarray, np.ndarray] | None
# Settings that say how a module was built or cut up, and not what it computes.
_BOOKKEEPING = ("training", "in_features", "out_features", "inplace")


def explain(case: Case, view: View, root: Root, values: Values) -> Finding:
    """For a difference no larger than rounding, or of unknown size."""
    left, right = view.pair.left, view.pair.right
    orders = rounding_orders(root.unit, values) if values and root.child is None else None
    sharded = [
        (side, row.event)
        for side, row in zip(case.sides, (left, right), strict=True)
        if isinstance(row.event, Assembled)
    ]
    summary = f"{_opening(root)}, {'by no more than rounding' if values else 'and the values were not kept'}."
    fix = (
        "Use one implementation on both sides, or remove the differences listed here; if none can go, waive this site."
    )
    settings = {}
    if orders is not None:
        summary += f" Replays give both sides' bits: {case.both(*orders)}."
        fix = f"Make the {case.sides[0]} module round as the {case.sides[1]}'s does."
    elif sharded and (
        root.unit.left.is_matmul or root.child or root.unit not in view.leaves or "TP" in root.unit.right.class_name
    ):
        side, event = sharded[-1]
        count = len(event.grid) * len(event.grid[0])
        summary += (
            f" The {side} shards this call over {count} ranks, and sharding itself changes the order of its sums."
        )
        fix = "Shard both sides alike, or neither; otherwise bound this difference with a waiver."
        settings = {
            key: "1"
            for key, axis in (("engine.tp_size", "tp"), ("engine.ulysses_degree", "sp"))
            if axis in right.event.layout.parallel
        }
    elif (left.record.autocast is None) != (right.record.autocast is None):
        fix = (
            f"Turn the {case.sides[0]} autocast {'on' if right.record.autocast else 'off'}, "
            f"as the {case.sides[1]} has it."
        )
        settings = {"autocast": str(right.record.autocast is not None).lower()}
    return Finding(
        cause="kernel",
        site=root.site,
        confidence="confirmed" if orders else "likely",
        summary=summary,
        fix=fix,
        evidence=evidence(case, view, root, values),
        settings=case.settings(settings),
        capture=None if values else case.capture,
    )


def explain_large(case: Case, view: View, root: Root, values: tuple[np.ndarray, np.ndarray]) -> Finding:
    """For a difference that rounding cannot make."""
    relation = relate(*values)
    if values[0].shape != values[1].shape:
        size = f"in shape: {case.both(*(list(one.shape) for one in values))}."
    else:
        size = f"by {relative_distance(*values):.2g} of its norm, which is more than rounding."
    where = root.unit.path or "the DiT's forward"
    return Finding(
        cause="unknown",
        site=root.site,
        confidence="likely",
        summary=f"{_opening(root)} {size}" + (f" {relation.sentence(case.sides)}" if relation else ""),
        fix=f"Compare the two implementations of {where}, and any hooks on it."
        + (
            f" `dump --ops {root.unit.path}` names the first operator that differs."
            if root.unit.path and not root.unit.left.ops
            else ""
        ),
        evidence=evidence(case, view, root, values),
    )


def explain_settings(case: Case, unit: Unit) -> Finding | None:
    """Settings that change the arithmetic outright, and so need no equal inputs to be believed."""
    if unit.left.module is None or unit.right.module is None:
        return None
    ours, theirs = (
        {**half.settings, "eps": eps} if (eps := epsilon_of(half)) else half.settings
        for half in (unit.left.module, unit.right.module)
    )
    for name in ("eps", "approximate"):
        if name in ours and name in theirs and ours[name] != theirs[name]:
            summary = f"The module's {name} differs: {case.both(ours[name], theirs[name])}."
            fix = f"Set {name} to {theirs[name]} in the {case.sides[0]} module."
            return Finding(cause="kernel", site=unit.path, confidence="confirmed", summary=summary, fix=fix)
    return None


def _opening(root: Root) -> str:
    if root.child:
        return f"Its inputs and earlier children are equal, and what it computes for {root.child} differs"
    return "Its inputs and weights are equal, and its output differs"


def evidence(case: Case, view: View, root: Root, values: Values) -> tuple[str, ...]:
    lines = [*_first_operator(case, root.unit), *(size_of(*values) if values else ())]
    if values and root.child is None and (distances := nearer_side(root.unit, values)) is not None:
        nearer = "Neither side" if distances[0] == distances[1] else f"The {case.sides[distances[1] < distances[0]]}"
        lines.append(
            f"{nearer} is nearer an fp64 replay. Relative error: {case.both(*(f'{d:.2g}' for d in distances))}."
        )
    rows = view.pair.left, view.pair.right
    for side, row in zip(case.sides, rows, strict=True):
        lines += [f"The {side} call was compiled, so only its boundary was seen."] * row.record.compiled
        if isinstance(row.event, Assembled) and (places := row.event.suspects.get(root.site)):
            lines.append(f"Only the part from {side} {row.event.ranks(places)} differs.")
    return (*lines, *(f"{name}: {case.both(a, b)}." for name, a, b in _differences(view, root.unit) if a != b))


def _differences(view: View, unit: Unit) -> Iterator[tuple[str, object, object]]:
    left, right = view.pair.left, view.pair.right
    if unit.left.module and unit.right.module:
        yield "class", unit.left.module.cls, unit.right.module.cls
        yield from _shared(unit.left.module.settings, unit.right.module.settings)
    for (ours, _), (theirs, _) in zip(unit.left.arguments.values(), unit.right.arguments.values(), strict=False):
        # The stride of a dimension of size one means nothing.
        strides = [
            [stride for stride, size in zip(s.strides, s.shape, strict=False) if size > 1] for s in (ours, theirs)
        ]
        if ours.shape == theirs.shape:
            yield f"strides of {ours.site.removeprefix(ours.module)[1:-1]}", *strides  # type: ignore[misc]
    yield "autocast", left.record.autocast or "off", right.record.autocast or "off"
    yield from _shared(left.event.layout.flags, right.event.layout.flags)
    yield from _shared(left.event.layout.arguments, right.event.layout.arguments)
    yield from _shared(left.event.folder.process.libraries, right.event.folder.process.libraries)
    yield "device", left.event.folder.process.device, right.event.folder.process.device


def _shared(ours: dict, theirs: dict) -> Iterator[tuple[str, object, object]]:
    return (
        (name, value, theirs[name])
        for name, value in ours.items()
        if name in theirs and name not in (*_BOOKKEEPING, "return_dict")
    )


def _first_operator(case: Case, unit: Unit) -> Iterator[str]:
    """The two sides run different lists of operators, so they are aligned on digests and not on position."""
    halves = unit.left, unit.right
    if not (unit.left.ops and unit.right.ops):
        return
    firsts = []
    for half, other in (halves, halves[::-1]):
        known = {tensor.digest for _, tensor in (*other.ops, *other.arguments.values(), *half.arguments.values())}
        known |= {int(held.facts.digest, 16) for one in halves for held in one.weights.values()}
        # What comes before the last shared result was only another way to it.
        results = [(slot, tensor) for slot, tensor in half.ops if not _only_moves(slot.site)]
        start = max((i + 1 for i, (_, tensor) in enumerate(results) if tensor.digest in known), default=0)
        firsts.append(results[min(start, len(results) - 1)][0] if results else None)
    shown = [
        f"{slot.site.partition(':')[2]}({', '.join(map(short, slot.from_dtypes))}) -> {short(slot.dtype)}"
        if slot
        else "none"
        for slot in firsts
    ]
    yield f"First operator that differs: {case.both(*shown)}."


def _only_moves(site: str) -> bool:
    name = site.partition(":")[2].removeprefix("aten.").partition(".")[0]
    return name in (
        "t",
        "view",
        "_unsafe_view",
        "reshape",
        "transpose",
        "permute",
        "expand",
        "detach",
        "clone",
        "contiguous",
        "alias",
    )
