"""Match the sites of two implementations that no family describes, by names, weights and equal digests."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from paritycheck.dump.sites import (
    OUTPUT,
    parent_of,
)
from paritycheck.run.rows import DumpRow, Pair


def discover_renames(pairs: Sequence[Pair]) -> dict[str, str]:
    """Right paths that have no namesake on the left, each with the one left module that is evidently the same."""
    left, right = pairs[0].left, pairs[0].right
    ours, theirs = _output_modules(left), _output_modules(right)
    renames: dict[str, str] = {}
    for marks in (_weight_marks, _output_marks):
        free_left = _unique(marks([pair.left for pair in pairs]), ours - theirs - set(renames.values()))
        free_right = _unique(marks([pair.right for pair in pairs]), theirs - ours - set(renames))
        renames |= {path: free_left[mark] for mark, path in free_right.items() if mark in free_left}
    return renames


def untrusted_sites(pairs: Sequence[Pair], slots: dict[str, tuple[int, int]]) -> set[str]:
    """Interior sites that share a name, with nothing to show that they share a meaning.

    A site is trusted when both modules are of one class, or when it is bit-exact in some pair. So is a leaf with a
    weight of the same shape on both sides, unless the DiT's output is exact without it, which shows another meaning.
    """
    left, right = pairs[0].left, pairs[0].right
    classes = [{module.path: module.cls for module in row.event.layout.modules} for row in (left, right)]
    leaves = _leaf_shapes(left), _leaf_shapes(right)

    def exact(site: str) -> list[bool]:
        a, b = slots[site]
        return [p.left.event.tensor(p.left.index, a).equals(p.right.event.tensor(p.right.index, b)) for p in pairs]

    output_exact = OUTPUT in slots and all(exact(OUTPUT))
    untrusted = set()
    for site, (a, b) in slots.items():
        ours, theirs = left.event.layout.slots[a], right.event.layout.slots[b]
        # One side may pad its sequence inside the model. A table's other length stays, as it can be a fault.
        is_padded = math.prod(ours.shape) != math.prod(theirs.shape) and (output_exact or ours.module in leaves[0])
        one_class = classes[0].get(ours.module, "") == classes[1].get(theirs.module)
        if not ours.module or (one_class and not is_padded) or any(exact(site)):
            continue
        same_leaf = leaves[0].get(ours.module, ()) == leaves[1].get(theirs.module) and ours.shape == theirs.shape
        if output_exact or not same_leaf:
            untrusted.add(site)
    return untrusted


def _output_modules(row: DumpRow) -> set[str]:
    return {slot.module for slot in row.event.layout.slots if slot.role == "output" and slot.module}


def _leaf_shapes(row: DumpRow) -> dict[str, tuple[int, ...]]:
    parents = {parent_of(path) for path in _output_modules(row)}
    weights = row.event.folder.weights(row.record.weights)
    return {
        weight.module: weight.shape for weight in weights if weight.name == "weight" and weight.module not in parents
    }


def _weight_marks(rows: list[DumpRow]) -> dict[str, Hashable]:
    # The cast to bf16 lets an fp32 master match the engine's copy.
    weights = rows[0].event.folder.weights(rows[0].record.weights)
    return {w.module: (w.shape, w.casts.get("bfloat16", w.digest)) for w in weights if w.name == "weight"}


def _output_marks(rows: list[DumpRow]) -> dict[str, Hashable]:
    slots = [(index, slot) for index, slot in enumerate(rows[0].event.layout.slots) if slot.role == "output"]
    return {slot.module: tuple(row.event.tensor(row.index, i).digest for row in rows[:4]) for i, slot in slots}


def _unique(marks: dict[str, Hashable], free: set[str]) -> dict[Hashable, str]:
    paths: dict[Hashable, list[str]] = defaultdict(list)
    for path, mark in marks.items():
        if path in free:
            paths[mark].append(path)
    return {mark: owners[0] for mark, owners in paths.items() if len(owners) == 1}
