"""Whose implementation each side's DiT is, and what its family says of the two."""

from dataclasses import replace

from paritycheck.dump.engines import engine_of
from paritycheck.dump.schema import Layout
from paritycheck.families.family import Family
from paritycheck.families.registry import family_of


def differ(left: Layout, right: Layout) -> bool:
    """Whether they are two implementations: an engine's and a trainer's, two engines', or two unrelated classes."""
    return engine_of(left) != engine_of(right) or (left.model != right.model and _are_unrelated(left, right))


def _are_unrelated(left: Layout, right: Layout) -> bool:
    """A subclass, or the same class in another script, has its forward at the same place."""
    ours, theirs = (layout.modules[0].source if layout.modules else None for layout in (left, right))
    return left.model.rpartition(".")[2] != right.model.rpartition(".")[2] and ours != theirs


def families_on(left: Layout, right: Layout) -> tuple[Family, Family] | None:
    """The family as it is on each side, where it describes both. Its names and units are those of a trainer."""
    family = family_of(left.model) or family_of(right.model)
    if family is None:
        return None
    unchanged = replace(family, renames=(), incomparable=(), input_scales={})
    ours, theirs = (family.on(engine) if (engine := engine_of(one)) else unchanged for one in (left, right))
    return (ours, theirs) if ours and theirs else None


def family_between(left: Layout, right: Layout) -> Family | None:
    """The family on the engine's side; between two engines, on the right."""
    both = families_on(left, right)
    return both and both[engine_of(right) is not None]
