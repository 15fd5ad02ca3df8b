"""Find and name the tensors of safetensors, .npy, .npz and .pt files, and of folders of them."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from paritycheck._errors import InputError
from paritycheck.dump._entries import Entry, Source
from paritycheck.dump._numpy_files import npy, npz
from paritycheck.dump._pt import PtFile, read_pt
from paritycheck.dump._reader import Progress
from paritycheck.dump._safetensors import DTYPE_NAMES, open_file

SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth")
_DIGITS = re.compile(r"\d+")


def natural(name: str) -> str:
    """A sort key that puts layers.2 before layers.10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(12), name)


def find_files(path: Path) -> Source:
    found = list(_walk(path)) if path.is_dir() else [str(path)]
    files = sorted((file for file in found if file.lower().endswith(SUFFIXES)), key=natural)
    if not files:
        cause = "holds no tensor files" if path.is_dir() else "not a kind of file that can be compared"
        raise InputError(f"{path}: {cause}. Give a dump, or files that end in {', '.join(SUFFIXES)}.")
    return Source(path, files, [file for file in found if not file.lower().endswith(SUFFIXES)])


def _walk(path: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}). Check its permissions.")

    seen = set()
    for parent, children, files in os.walk(path, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        # Hidden files are caches, or the ._ companions that macOS adds to archives.
        children[:] = sorted(name for name in children if not name.startswith("."))
        yield from (f"{parent}{os.sep}{name}" for name in files if not name.startswith("."))


def list_tensors(source: Source, in_order: bool, progress: Progress) -> None:
    """safetensors keeps no order, so with `in_order` its names are sorted."""
    # A file's tensors are compared one after another, so the last file is the only one worth keeping.
    read, open_zip = lru_cache(maxsize=1)(read_pt), lru_cache(maxsize=1)(zipfile.ZipFile)
    for done, file in enumerate(source.files):
        progress("reading", done, len(source.files))
        suffix = file.rpartition(".")[2].lower()
        if not os.path.isfile(file):
            raise InputError(f"{file}: not a regular file. Mend the link, or save the tensors to a file.")
        if suffix == "safetensors":
            source.entries += _safetensors(file, in_order)
        elif suffix == "npy":
            source.entries += npy(file)
        elif suffix == "npz":
            source.entries += npz(file, open_zip)
        else:
            source.entries += [Entry(name, file, load=partial(_item, read, file, name)) for name in read(file).tensors]


def _item(read: Callable[[str], PtFile], file: str, name: str) -> np.ndarray:
    return read(file).tensors[name]


def _safetensors(file: str, in_order: bool) -> list[Entry]:
    opened = open_file(Path(file))
    entries = []
    for name in sorted(opened.items, key=natural) if in_order else opened.items:
        item = opened.items[name]
        if item.dtype not in DTYPE_NAMES:
            raise InputError(f"{file}: {name} has the dtype {item.dtype}, which is not read. Save it viewed as uint8.")
        entries.append(Entry(name, file, DTYPE_NAMES[item.dtype], item.shape, *opened.span(name)))
    return entries


def settle_names(sources: Sequence[Source]) -> None:
    """A tensor keeps its own name, whichever file holds it, unless either side has that name twice."""
    if all(len(source.entries) == 1 and not source.entries[0].name and source.path.is_file() for source in sources):
        for source in sources:
            source.entries[0].name = sources[0].path.stem
        return
    stems = [partial(_stem, source) for source in sources]
    for source, stem in zip(sources, stems, strict=True):
        for entry in source.entries:
            entry.name = entry.name or stem(entry.file)
    repeated = {name for source in sources for name in _repeated(source)}
    for source, stem in zip(sources, stems, strict=True) if repeated else ():
        for entry in source.entries:
            if entry.name in repeated:
                entry.name = f"{stem(entry.file)}:{entry.name}"
        if names := _repeated(source):
            raise InputError(f"{source.path}: holds {names[0]} twice. Keep one format of each file in the folder.")


def _stem(source: Source, file: str) -> str:
    inside = source.path.name if file == str(source.path) else file[len(str(source.path)) + 1 :]
    return inside.rpartition(".")[0]


def _repeated(source: Source) -> list[str]:
    return [name for name, count in Counter(entry.name for entry in source.entries).items() if count > 1]
