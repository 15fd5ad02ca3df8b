"""All that the recorder needs to know of a tensor besides its bytes.

The model empties the CPU's caches between two modules, so each line of the recorder runs cold, at several times its
usual cost. A call has hundreds of tensors in a dozen forms, so whatever follows from the form is worked out once.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from paritycheck.dump.fingerprints import Chunker, chunker
from paritycheck.dump.tokens import ITEM_SIZES, sketched_elements
from paritycheck.hooks.tensors import device
from paritycheck.hooks.tensors.memory import Strided, extent, strided
from paritycheck.hooks.tensors.nested import dtype_name, plain

_MAX_FORMS = 1 << 14


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    extent: int
    # Whether its first dimension holds the rows. A tensor that could go either way is recorded both ways.
    splits: tuple[bool, ...]
    # Its bytes lie in the host's memory in C order, and can be hashed where they are.
    in_place: bool
    strided: Strided | None
    hashed_on_device: bool
    # For all of its bytes.
    cut: Chunker | None
    # For each split, where the bytes of every row's sketch lie. Empty for a tensor that has none.
    sketched: tuple[np.ndarray, ...]


def form_of(tensor: Tensor, batch: int, forms: dict[object, Form]) -> Form | None:
    """None for a tensor with no dense elements. A batch of 0 says that the tensor has no rows."""
    try:
        place = tensor.is_cpu or tensor.device
        key = (batch, tensor.dtype, tensor.shape, tensor.stride(), tensor.layout, place, tensor.is_neg())
    except RuntimeError:
        # Nested and compressed tensors have no shape or no strides.
        return None
    if (form := forms.get(key)) is None and plain(tensor) is not None:
        if len(forms) >= _MAX_FORMS:
            forms.clear()
        form = forms[key] = _work_out(tensor, batch)
    return form


def _work_out(tensor: Tensor, batch: int) -> Form:
    shape = tuple(tensor.shape) or (1,)
    if batch and shape[0] == batch:
        splits: tuple[bool, ...] = (True,)
    else:
        splits = (False, True) if batch > 1 and shape[0] and shape[0] % batch == 0 else (False,)
    # A complex tensor may have a conjugation still to be done, which its form does not tell.
    readable = tensor.is_cpu and not (tensor.is_neg() or tensor.is_complex())
    return Form(
        dtype=dtype_name(tensor.dtype),
        shape=shape,
        strides=tensor.stride() or (1,),
        size=tensor.nbytes,
        extent=extent(tensor),
        splits=splits,
        in_place=readable and tensor.is_contiguous(),
        strided=strided(tensor) if readable and not tensor.is_contiguous() else None,
        hashed_on_device=device.hashes_on_device(tensor),
        cut=chunker(tensor.nbytes),
        sketched=tuple(_sketched(tensor.numel(), tensor.itemsize, batch, split) for split in splits)
        if batch and tensor.numel() and dtype_name(tensor.dtype) in ITEM_SIZES
        else (),
    )


def _sketched(size: int, item: int, batch: int, split: bool) -> np.ndarray:
    size //= batch if split else 1
    elements = np.arange(batch)[:, None] * size * split + sketched_elements(size)
    return (elements[..., None] * item + np.arange(item)).reshape(batch, -1)
