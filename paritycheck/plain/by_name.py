"""Compare two sets of plain tensors by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from paritycheck.errors import InputError
from paritycheck.foreign.entries import Source
from paritycheck.foreign.files import find_files, list_tensors, settle_names
from paritycheck.foreign.sglang_dumper import dumper_ranks, list_dumper_tensors
from paritycheck.numerics.distances import combine, heat_map
from paritycheck.plain.findings import Unequal, plain_findings
from paritycheck.plain.tensors import Reader, compare_entries
from paritycheck.progress import Progress
from paritycheck.result import Coverage, Facts, HeatMap, Site, Tensors
from paritycheck.result.entry import Entry, cause_of_tensors, note
from paritycheck.rules.coverage import inferred
from paritycheck.rules.coverage.missing_tensor import missing_tensors
from paritycheck.rules.forward.replicas import ranks_disagree
from paritycheck.words import listed

SIDES = ("left", "right")
# A heat map holds both tensors in memory, and nothing else here does.
MAX_HEAT_MAP_ELEMENTS = 1 << 24

Key = tuple[str, int | None, int]


def compare_plain(left: Path, right: Path, progress: Progress) -> tuple[Facts, list[Entry]]:
    sources = _open(left, right, progress)
    lefts, rights = ({(each.name, each.step, each.repeat): each for each in source.entries} for source in sources)
    pairs = [(entry, rights[key]) for key, entry in lefts.items() if key in rights]
    if not pairs:
        examples = " against ".join(_label(next(iter(keys))) for keys in (lefts, rights))
        raise InputError(f"{left} and {right} have no tensor name in common ({examples}). Check both paths.")
    sites: dict[str, list[Site]] = {}
    unequal: list[Unequal] = []
    with Reader() as left_reader, Reader() as right_reader:
        for done, (a, b) in enumerate(pairs):
            progress("comparing", done, len(pairs))
            site = compare_entries(a, b, left_reader, right_reader)
            sites.setdefault(a.name, []).append(site)
            if not site.bit_exact:
                unequal.append(Unequal(site, a, b))
        heat = _heat_map(unequal, left_reader, right_reader)
        findings = plain_findings(unequal, sites, sources[0].ordered, left_reader, right_reader)
    alone = [[_label(key) for key in own if key not in other] for own, other in ((lefts, rights), (rights, lefts))]
    facts = Facts(
        sides=SIDES,
        paths=(str(left), str(right)),
        tensors=Tensors(
            compared=len(pairs),
            bit_exact=len(pairs) - len(unequal),
            dtype_mismatches=sum(each.site.dtype_mismatches for each in unequal),
            shape_mismatches=sum(each.site.shape_mismatches for each in unequal),
        ),
        first_divergence=unequal[0].site.site if unequal else None,
        sites=tuple(map(_merge, sites.values())),
        heat_map=heat,
        coverage=Coverage(one_sided=(tuple(alone[0]), tuple(alone[1]))),
    )
    return facts, [
        *map(cause_of_tensors, findings),
        *(missing_tensors(side, names) for side, names in zip(SIDES, alone, strict=True) if names),
        *(ranks_disagree(*failure) for failure in dict.fromkeys((*sources[0].failures, *sources[1].failures))),
        *(note(inferred.RULE.id, text) for text in _notes(sources)),
    ]


def _open(left: Path, right: Path, progress: Progress) -> list[Source]:
    sources = [find_files(left), find_files(right)]
    ranks = [dumper_ranks(source) for source in sources]
    if any(ranks) and not all(ranks):
        raise InputError(f"{left} and {right}: only one is a folder of sglang's dumper. Give two of one kind.")
    for source in sources:
        if all(ranks):
            list_dumper_tensors(source, ranks[0] == ranks[1] and len(ranks[0]) > 1, progress)
        else:
            list_tensors(source, source is sources[0], progress)
        if not source.entries:
            raise InputError(f"{source.path}: holds no tensors. Check that the program wrote them.")
    if not any(ranks):
        settle_names(sources)
    return sources


def _label(key: Key) -> str:
    name, step, repeat = key
    return name + ("" if step is None else f" at step {step}") + (f", time {repeat + 1}" if repeat else "")


def _heat_map(unequal: Sequence[Unequal], left: Reader, right: Reader) -> HeatMap | None:
    """Of the first tensor whose values differ. A scalar makes a poor picture, so it is the last choice."""
    drawable = [
        (size.elements == 1, each)
        for each in unequal
        if (size := each.site.difference) and size.count and size.elements <= MAX_HEAT_MAP_ELEMENTS
    ]
    if not drawable:
        return None
    _, chosen = min(drawable, key=lambda pair: pair[0])
    return heat_map(chosen.site.site, left.array(chosen.left), right.array(chosen.right))


def _merge(tensors: Sequence[Site]) -> Site:
    if len(tensors) == 1:
        return tensors[0]
    unequal = [each for each in tensors if not each.bit_exact]
    first, difference = (unequal or tensors)[0], None
    for each in unequal:
        if each.difference is not None:
            difference = each.difference if difference is None else combine(difference, each.difference)
    compared = Counter(step for each in tensors for step, _, _ in each.steps)
    exact = Counter(step for each in tensors for step, _, bit_exact in each.steps if bit_exact)
    return replace(
        first,
        compared=len(tensors),
        bit_exact=len(tensors) - len(unequal),
        dtype_mismatches=sum(each.dtype_mismatches for each in unequal),
        shape_mismatches=sum(each.shape_mismatches for each in unequal),
        steps=tuple((step, count, exact[step]) for step, count in sorted(compared.items())),
        difference=difference,
        mixed_dtypes=any(each.dtypes != first.dtypes for each in unequal),
    )


def _notes(sources: Sequence[Source]) -> tuple[str, ...]:
    notes = [note for source in sources for note in source.notes]
    notes += [f"Not read: {listed(source.ignored)}." for source in sources if source.ignored]
    if sources[0].path.samefile(sources[1].path):
        notes.append("Both paths lead to the same place.")
    return tuple(dict.fromkeys(notes))
