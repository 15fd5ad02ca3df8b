"""Find and name the tensors of safetensors, .npy, .npz and .pt files, and of folders of them."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize
from xxhash import xxh3_128_intdigest

from paritycheck.dump.tensor_file import DTYPE_NAMES, open_file
from paritycheck.errors import InputError
from paritycheck.foreign.entries import Entry, Source
from paritycheck.foreign.numpy_files import npy, npz
from paritycheck.foreign.pt import PtFile, read_pt
from paritycheck.progress import Progress

SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth")
SMALL_FILE_BYTES = 1 << 16
_DIGITS = re.compile(r"\d+")


def natural(name: str) -> str:
    """A sort key that puts layers.2 before layers.10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(12), name)


def find_files(path: Path) -> Source:
    source = Source(path, [], [])
    for file, regular in _walk(str(path), set()) if path.is_dir() else [(str(path), path.is_file())]:
        if not file.lower().endswith(SUFFIXES):
            source.ignored.append(file)
        elif regular:
            source.files.append(file)
        else:
            raise InputError(f"{file}: not a regular file. Mend the link, or save the tensors to a file.")
    if not source.files:
        cause = "holds no tensor files" if path.is_dir() else "not a kind of file that can be compared"
        raise InputError(f"{path}: {cause}. Give a dump, or files that end in {', '.join(SUFFIXES)}.")
    source.ignored.sort()
    return source


def _walk(folder: str, above: set[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether it is a regular one. Links are followed, except back up the tree."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        # Hidden files are caches, or the ._ companions that macOS adds to archives.
        found = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from None
    for entry in found:
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path, entry.is_file()


def list_tensors(source: Source, in_order: bool, progress: Progress) -> None:
    """Neither a folder nor a safetensors file keeps an order, so with `in_order` their names are sorted."""
    # A file's tensors are compared one after another, so the last file is the only one worth keeping.
    read, open_zip = lru_cache(maxsize=1)(read_pt), lru_cache(maxsize=1)(zipfile.ZipFile)
    skip = len(str(source.path))
    source.files.sort(key=(lambda file: natural(file[skip:])) if in_order else None)
    for done, file in enumerate(source.files):
        progress("reading", done, len(source.files))
        suffix = file.rpartition(".")[2].lower()
        if suffix == "safetensors":
            entries = _lone_tensor(file) or _safetensors(file)
            if in_order and entries[1:]:
                entries.sort(key=lambda entry: natural(entry.name))
            source.entries += entries
        elif suffix == "npy":
            source.entries += npy(file)
        elif suffix == "npz":
            source.entries += npz(file, open_zip)
        else:
            source.entries += [Entry(name, file, load=partial(_item, read, file, name)) for name in read(file).tensors]


def _item(read: Callable[[str], PtFile], file: str, name: str) -> np.ndarray:
    return read(file).tensors[name]


def _lone_tensor(file: str) -> list[Entry]:
    """The entry of a small file with one tensor, from a single read. In a folder of these, opening is the cost."""
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            if (size := os.lseek(descriptor, 0, os.SEEK_END)) >= SMALL_FILE_BYTES:
                return []
            data = os.pread(descriptor, size, 0)
        finally:
            os.close(descriptor)
        ((name, tensor),) = deserialize(data)
        values, dtype = tensor["data"], DTYPE_NAMES[tensor["dtype"]]
    # The general reader takes the rest, and says what is wrong with them.
    except (OSError, SafetensorError, ValueError, KeyError):
        return []
    place = len(data) - len(values), len(values)
    return [Entry(name, file, dtype, tuple(tensor["shape"]), *place, digest=xxh3_128_intdigest(values))]


def _safetensors(file: str) -> list[Entry]:
    opened = open_file(file)
    entries = []
    for name, item in opened.items.items():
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
    stems = [partial(_stem, str(source.path)) for source in sources]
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


def _stem(root: str, file: str) -> str:
    inside = os.path.basename(file) if file == root else file[len(root) :].lstrip(os.sep)
    return inside.rpartition(".")[0]


def _repeated(source: Source) -> list[str]:
    return [name for name, count in Counter(entry.name for entry in source.entries).items() if count > 1]
