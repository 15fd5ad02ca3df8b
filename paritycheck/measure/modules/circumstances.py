"""All else that is known of a module whose output differs on equal inputs and weights."""

from collections.abc import Iterator

import numpy as np

from paritycheck.dump.sites import argument_name, member_site, operator_name
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.views import ModulePair, View
from paritycheck.numerics.dtypes import short
from paritycheck.pairing.sites.assembly import Assembled

Values = tuple[np.ndarray, np.ndarray] | None


# Settings that say how a module was built or cut up, and not what it computes.
_BOOKKEEPING = ("training", "in_features", "out_features", "inplace")


def _unread(view: View, root: Root) -> list[str]:
    """The module's weights, its children's included, that a side had and that capture could not read."""
    rows, inside = (view.pair.left, view.pair.right), f"{root.unit.path}." if root.unit.path else ""
    found = [
        member_site(rename(module), name)
        for row, rename in zip(rows, view.plan.renames, strict=True)
        for module, name in row.event.folder.unread(row.record.weights)
        if f"{rename(module)}.".startswith(inside)
    ]
    # Older dumps do not list them, and a module with weights on one side alone shows it all the same.
    ours, theirs = root.unit.left.weights, root.unit.right.weights
    return found or [member_site(root.unit.path, name) for name in ours | theirs if not (ours and theirs)]


def opening(view: View, root: Root) -> str:
    if unread := _unread(view, root):
        return (
            f"Its inputs are equal, its weights could not all be read (such as {unread[0]}), and what it makes differs"
        )
    if root.child:
        return f"Its inputs and earlier children are equal, and what it computes for {root.child} differs"
    return "Its inputs and weights are equal, and its output differs"


def root_evidence(case: Case, view: View, root: Root, values: Values) -> tuple[str, ...]:
    lines = [*_first_operator(case, root.unit), *(size_of(*values) if values else ())]
    rows = view.pair.left, view.pair.right
    for side, row in zip(case.sides, rows, strict=True):
        lines += [f"The {side} call was compiled, so only its boundary was seen."] * row.record.compiled
        if isinstance(row.event, Assembled) and (places := row.event.suspects.get(root.site)):
            lines.append(f"Only the part from {side} {row.event.ranks(places)} differs.")
    return (*lines, *(f"{name}: {case.both(a, b)}." for name, a, b in _differences(view, root.unit) if a != b))


def _differences(view: View, unit: ModulePair) -> Iterator[tuple[str, object, object]]:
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
            yield f"strides of {argument_name(ours.site)}", *strides  # type: ignore[misc]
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


def _first_operator(case: Case, unit: ModulePair) -> Iterator[str]:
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
        f"{operator_name(slot.site)}({', '.join(map(short, slot.from_dtypes))}) -> {short(slot.dtype)}"
        if slot
        else "none"
        for slot in firsts
    ]
    yield f"First operator that differs: {case.both(*shown)}."


def _only_moves(site: str) -> bool:
    name = operator_name(site).removeprefix("aten.").partition(".")[0]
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
