"""skipped: modules ran on one side and not on the other, as when a cache reuses an earlier step's result."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from paritycheck.dump.opened import Table
from paritycheck.dump.sites import lies_in, parent_of
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import ModuleWeights, Symptom
from paritycheck.measure.modules.views import View
from paritycheck.pairing.sites.plan import Rename
from paritycheck.result import Finding
from paritycheck.rules.forward.caches import caches_on
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow

_MAX_NAMED = 4
# Each module of a row is asked about in turn. For each, the side and the outermost modules that it skipped inside.
_skips: "weakref.WeakKeyDictionary[View, dict[str, tuple[int, list[str]]]]" = weakref.WeakKeyDictionary()


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, ModuleWeights):
        return None
    view, around = symptom.view, symptom.unit.path
    if view not in _skips:
        _skips[view] = dict(_find(case, view))
    if around not in _skips[view]:
        return None
    side, paths = _skips[view][around]
    row = view.pair[side]
    name, rename = case.who[side], view.plan.renames[side]
    steps: dict[bool, set[int]] = defaultdict(set)
    for group in case.judgement.matching.groups:
        ran = paths[0] in _modules_run(group.pairs[0].recorded[side].event.table, rename)
        steps[ran] |= {pair.step for pair in group.pairs}
    named = ", ".join(paths[:_MAX_NAMED]) + (f" and {len(paths) - _MAX_NAMED} more" if paths[_MAX_NAMED:] else "")
    caches = caches_on(row.event.layout)
    elsewhere = "in other calls, " if steps[True] & steps[False] else ""
    return Finding(
        cause="skipped",
        site=around or paths[0],
        confidence="confirmed" if caches or paths[0] in _ever_run(case, view, side) else "likely",
        summary=f"The {name} did not run {named} at {_steps(steps[False])}, and the {case.who[1 - side]} did.",
        fix=" ".join(cache.fix for cache in caches)
        or f"Turn off whatever reuses or skips blocks in the {name}, such as cache-dit or TeaCache.",
        evidence=(f"The {name} did run them {elsewhere}at {_steps(steps[True])}.",) * bool(steps[True]),
        sites=(around,) if around else tuple(paths),
        settings=case.settings({key: value for cache in caches for key, value in cache.settings.items()}),
    )


def _steps(steps: set[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, sorted(steps)))}"


def _modules_run(table: Table, rename: Rename) -> set[str]:
    """With the modules around them, since a list of blocks is never called, and a fused block may not be."""
    found: set[str] = set()
    for path in {slot.module for slot in table.layout.slots}:
        path = rename(path)
        while path and path not in found:
            found.add(path)
            path = parent_of(path)
    return found


def _same_model(case: Case, view: View, side: int) -> list[DumpRow]:
    own = view.pair[side]
    place = own.event.folder, own.record.instance
    return [row for row in case.rows[side] if (row.event.folder, row.record.instance) == place]


def _ever_run(case: Case, view: View, side: int) -> set[str]:
    tables = {row.event.table for row in _same_model(case, view, side)}
    return {path for table in tables for path in _modules_run(table, view.plan.renames[side])}


def _find(case: Case, view: View) -> Iterator[tuple[str, tuple[int, list[str]]]]:
    # A sharded row that was put together lacks the sites that had no values to join.
    rows = view.pair.recorded
    for side, row in enumerate(rows):
        if not view.plan.one_sided[1 - side] or row.record.compiled:
            continue
        ours, theirs = (_modules_run(rows[one].event.table, view.plan.renames[one]) for one in (side, 1 - side))
        held = {path for path, unit in view.units.items() if unit.left.module and unit.right.module}
        absent = [path for path in view.units if path in held & theirs - ours and _caller(path, held) in ours | {""}]
        ever = _ever_run(case, view, side) if absent else set()
        inside: dict[str, list[str]] = defaultdict(list)
        for path in absent:
            if (path in ever and not _is_reused_exactly(case, view, side, path)) or _is_dropped_block(
                row, path, theirs
            ):
                inside[next(view.ancestors(path)).path].append(path)
        # Compiling a block hides its children from then on.
        if caches_on(row.event.layout) or not any("torch.compile" in note for note in row.event.folder.notes):
            yield from ((around, (side, paths)) for around, paths in inside.items())


def _caller(path: str, modules: set[str]) -> str:
    """The nearest module around this one. A list of modules is none, since it is never called."""
    path = parent_of(path)
    return path if not path or path in modules else _caller(path, modules)


def _is_dropped_block(row: DumpRow, path: str, run_by_other: set[str]) -> bool:
    """A small module that never runs is merely fused into another. A whole block of the DiT's own lists is not."""
    is_block = path.rpartition(".")[2].isdigit() and "." not in parent_of(path)
    has_parts = any(other.startswith(f"{path}.") for other in run_by_other)
    return is_block and has_parts and not row.event.folder.process.site_filter


def _is_reused_exactly(case: Case, view: View, side: int, path: str) -> bool:
    """What does not change between calls, such as a position table, may be computed once without harm.

    This side must have run the module in a row that stands for this one. The two sides may round differently, so any
    of three signs is enough: that row has the other side's outputs, or its inputs, or it is paired with a row in which
    the other side got the same outputs as here.
    """
    rows, other = (view.pair.left, view.pair.right), 1 - side

    @cache
    def slots(table: Table, of: int, role: str) -> dict[str, list[int]]:
        """Of the modules inside too, since an engine may call a container's parts and never the container."""
        found = defaultdict(list)
        for index, slot in enumerate(table.layout.slots):
            if slot.role == role and lies_in(module := view.plan.renames[of](slot.module), path):
                found[module].append(index)
        return found

    def digests(row: DumpRow, of: int, role: str) -> dict[str, list[int]]:
        found = slots(row.event.table, of, role)
        return {module: [row.event.tensor(row.index, index).digest for index in own] for module, own in found.items()}

    wanted = {role: digests(rows[other], other, role) for role in ("output", "argument")}

    def agrees(row: DumpRow, of: int, role: str) -> bool:
        found = digests(row, of, role)
        shared = found.keys() & wanted[role].keys()
        return bool(shared) and all(found[module] == wanted[role][module] for module in shared)

    ran = {row for row in _same_model(case, view, side) if slots(row.event.table, side, "output")}
    if any(agrees(row, side, role) for row in ran for role in wanted):
        return True
    pairs = ((pair.left, pair.right) for group in case.judgement.matching.groups for pair in group.pairs)
    return any(pair[side] in ran and agrees(pair[other], other, "output") for pair in pairs)


RULE = Rule(
    id="skipped",
    title="Some modules ran on one side only.",
    evidence="A cache such as cache-dit or TeaCache does this. The finding names the modules and the steps.",
    healthy="Reusing a result that would have come out the same, such as a table of positions, does not count. "
    "Nor does a small module that is fused into another.",
    fix="Turn the cache off. The finding names the engine's switch.",
    explains={180: explain},
)
