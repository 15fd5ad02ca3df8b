"""Folders written by sglang's dumper: one .pt file for each tensor and rank."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from paritycheck.errors import InputError
from paritycheck.foreign.entries import Entry, Source
from paritycheck.foreign.pt import PtFile, read_pt
from paritycheck.foreign.unshard import Shard, unshard
from paritycheck.progress import Progress

_FILE = re.compile(r"step=(\d{1,18})___rank=(\d{1,18})___dump_index=(\d{1,18})___(name=.*)\.pt")
_TAG_START = re.compile(r"___(?=[A-Za-z]\w*=)")
_HOOK_PREFIX = "non_intrusive__"


@dataclass(frozen=True)
class _File:
    path: str
    step: int
    rank: int
    index: int
    site: str
    # A checkpointed forward's second pass, which must equal its first.
    recompute: bool


@dataclass(frozen=True)
class _Member:
    file: _File
    leaf: str
    meta: dict[Any, Any]


def _parse(path: str) -> _File | None:
    if (match := _FILE.fullmatch(os.path.basename(path))) is None:
        return None
    tags = dict(tag.partition("=")[::2] for tag in _TAG_START.split(match[4]))
    name, status = tags.pop("name"), tags.pop("recompute_status", "")
    if name.startswith(_HOOK_PREFIX):
        # The module's path already has it.
        tags.pop("layer_id", None)
    kept = ",".join(f"{key}={value}" for key, value in sorted(tags.items()) if not key.endswith(("_rank", "_size")))
    site = name.removeprefix(_HOOK_PREFIX) + (f"{{{kept}}}" if kept else "")
    return _File(path, int(match[1]), int(match[2]), int(match[3]), site, status == "recompute")


def dumper_ranks(source: Source) -> set[int]:
    """Empty if sglang's dumper did not write the folder."""
    candidates = (path for path in source.files if path.endswith(".pt"))
    return {file.rank for file in map(_parse, candidates) if file} if source.path.is_dir() else set()


def list_dumper_tensors(source: Source, by_rank: bool, progress: Progress) -> None:
    """With `by_rank`, both sides have the same ranks, so tensors without `dims` are compared rank by rank."""
    parsed = {path: _parse(path) for path in source.files}
    source.ignored += [path for path, file in parsed.items() if file is None]
    files = sorted(filter(None, parsed.values()), key=lambda file: (file.step, file.index, file.rank, file.path))
    if len(runs := sorted({os.path.dirname(file.path) for file in files})) > 1:
        raise InputError(f"{source.path}: holds {len(runs)} of the dumper's folders. Give one, such as {runs[0]}.")
    read = lru_cache(maxsize=1)(read_pt)
    groups: dict[tuple[str, int, int], list[_Member]] = {}
    repeats: Counter[tuple[object, ...]] = Counter()
    for done, file in enumerate(files):
        progress("reading", done, len(files))
        content = read(file.path)
        repeats[key := (file.site, file.step, file.rank, file.recompute)] += 1
        rank = f"{{rank={file.rank}}}" if by_rank and content.meta.get("dims") is None else ""
        for leaf in content.tensors:
            site = f"{file.site}{'.' if leaf else ''}{leaf}{rank}"
            groups.setdefault((site, file.step, repeats[key] - 1), []).append(_Member(file, leaf, content.meta))
    for (site, step, repeat), members in groups.items():
        load = partial(_assemble, source, read, site, step, members)
        source.entries.append(Entry(site, members[0].file.path, load=load, step=step, repeat=repeat))
    source.ordered = True


def _assemble(
    source: Source, read: Callable[[str], PtFile], site: str, step: int, members: Sequence[_Member]
) -> np.ndarray:
    shards = [
        Shard(member.file.rank, read(member.file.path).tensors[member.leaf], member.meta, member.file.recompute)
        for member in members
    ]
    whole = unshard(shards, f"{source.path}: {site} at step {step}")
    source.failures += [(site, failure) for failure in whole.failures]
    source.notes += whole.notes
    return whole.values
