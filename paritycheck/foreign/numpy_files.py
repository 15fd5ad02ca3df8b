"""List the tensors of .npy and .npz files. Pickled arrays are refused."""

import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from paritycheck.errors import InputError
from paritycheck.foreign.entries import Entry
from paritycheck.numerics.dtypes import DTYPES


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # numpy, zipfile and zlib raise a dozen kinds of error for a damaged file.
    except Exception as error:
        cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error).lower() else error
        raise InputError(f"{file}: not a whole file of numeric arrays ({cause}). Save it again with numpy.") from None


def _native(file: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.name not in DTYPES:
        raise InputError(
            f"{file}: holds the dtype {values.dtype}, which is not numeric. numpy's files lose bf16 and fp8; "
            "save those as safetensors or .pt."
        )
    return values.astype(DTYPES[values.dtype.name], copy=False)


def npy(file: str) -> list[Entry]:
    with _reading(file):
        mapped = np.lib.format.open_memmap(file, mode="r")
        if mapped.offset + math.prod(mapped.shape) * mapped.itemsize != os.path.getsize(file):
            raise ValueError("more data follows its array")
    if mapped.flags.c_contiguous and mapped.dtype.isnative and mapped.dtype.name in DTYPES:
        return [Entry("", file, mapped.dtype.name, mapped.shape, mapped.offset, mapped.nbytes)]
    return [Entry("", file, load=partial(_load_npy, file))]


def _load_npy(file: str) -> np.ndarray:
    with _reading(file):
        return _native(file, np.load(file, allow_pickle=False))


def npz(file: str, open_zip: Callable[[str], zipfile.ZipFile]) -> list[Entry]:
    with _reading(file):
        members = open_zip(file).namelist()
    return [Entry(name.removesuffix(".npy"), file, load=partial(_load_npz, file, open_zip, name)) for name in members]


def _load_npz(file: str, open_zip: Callable[[str], zipfile.ZipFile], member: str) -> np.ndarray:
    with _reading(file), open_zip(file).open(member) as stream:
        return _native(file, np.lib.format.read_array(stream, allow_pickle=False))
