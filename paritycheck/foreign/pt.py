"""Read a .pt file as data. This is the only reader that needs torch."""

import os
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from paritycheck.errors import InputError
from paritycheck.numerics.dtypes import DTYPES

MAX_DEPTH = 32
MAX_ITEMS = 1_000_000
# For an expanded tensor, whose size the file's does not bound.
MAX_EXPANDED_BYTES = 4 << 30
# Mapping costs more than reading a small file.
_MAP_FROM_BYTES = 16 << 20


@dataclass(frozen=True)
class PtFile:
    # By the path of keys and indices that leads to each; a lone tensor has the empty name.
    tensors: dict[str, np.ndarray]
    # That of sglang's dumper; empty for other files.
    meta: dict[Any, Any]


def read_pt(file: str) -> PtFile:
    content, meta = _load(file), {}
    if isinstance(content, dict) and content.keys() == {"value", "meta"} and _is_dumper_meta(content["meta"]):
        content, meta = content["value"], content["meta"]
    tensors: dict[str, np.ndarray] = {}
    for count, (name, item) in enumerate(_walk(file, "", content, 0)):
        if count > MAX_ITEMS:
            raise InputError(f"{file}: holds more than the limit of {MAX_ITEMS} items. Save lists as tensors.")
        if isinstance(item, dict | list | tuple):
            continue
        if name in tensors:
            raise InputError(f"{file}: two of its items are both named {name}. Rename one.")
        tensors[name] = _as_array(file, name, item)
    return PtFile(tensors, meta)


def _is_dumper_meta(meta: object) -> bool:
    return isinstance(meta, dict) and {"name", "dump_index"} <= meta.keys()


def _load(file: str) -> object:
    try:
        import torch
    except ImportError:
        raise InputError(f"{file}: reading .pt files needs torch. Install it with: pip install torch") from None
    if torch.__version__ < "2.6":
        raise InputError(f"{file}: before torch 2.6, a crafted .pt file can run code when loaded. Upgrade torch.")
    try:
        mapped = os.path.getsize(file) >= _MAP_FROM_BYTES and zipfile.is_zipfile(file)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise InputError(
            f"{file}: holds something other than tensors and plain data, or is damaged, so it was not loaded. "
            "Save only tensors, numbers, strings, lists and dicts."
        ) from None
    # torch raises a dozen kinds of error for a damaged file.
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise InputError(f"{file}: not a whole .pt file of data ({cause}). Copy or save it again.") from None


def _walk(file: str, name: str, item: object, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise InputError(f"{file}: nested more than {MAX_DEPTH} deep, or holds itself. Save a flatter structure.")
    yield name, item
    if isinstance(item, dict | list | tuple):
        for key, child in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _walk(file, f"{name}.{key}" if depth else str(key), child, depth + 1)


def _as_array(file: str, name: str, item: object) -> np.ndarray:
    """Plain values are compared too, since to skip them could pass two files that differ."""
    import torch

    if isinstance(item, bool | float | complex) or (isinstance(item, int) and abs(item) < 2**63):
        return np.array(item)
    if item is None or isinstance(item, str | bytes | bytearray | torch.dtype | torch.device):
        return np.frombuffer(repr(item).encode(), np.uint8)
    if isinstance(item, int):
        return np.frombuffer(hex(item).encode(), np.uint8)
    what = f"{file}: {name or 'its content'}"
    if not isinstance(item, torch.Tensor):
        raise InputError(f"{what} is a {type(item).__name__}, not data. Save only tensors, numbers and strings.")
    dtype = str(item.dtype).removeprefix("torch.")
    dense = item.layout == torch.strided and not (item.is_meta or item.is_nested)
    if type(item) not in (torch.Tensor, torch.nn.Parameter) or not dense or dtype not in DTYPES:
        raise InputError(f"{what} is not a plain dense tensor of a known dtype ({dtype}). Convert it before saving.")
    if item.numel() * item.element_size() > max(item.untyped_storage().nbytes(), MAX_EXPANDED_BYTES):
        raise InputError(f"{what} expands past the limit of {MAX_EXPANDED_BYTES >> 30} GiB. Save it unexpanded.")
    values = item.detach().resolve_conj().resolve_neg()
    if dtype.startswith(("bfloat", "float8")):
        # numpy takes these only by their bits.
        return values.view(torch.int16 if dtype == "bfloat16" else torch.uint8).numpy().view(DTYPES[dtype])
    return values.numpy()
