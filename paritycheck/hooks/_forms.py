"""All that the recorder needs to know of a tensor besides its bytes.

Each question put to torch costs a microsecond once the model has emptied the caches, and a call has hundreds of
tensors in a dozen forms. So the answers are kept.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from paritycheck.hooks import _device
from paritycheck.hooks._tensors import dtype_name, is_dense, plain

_MAX_FORMS = 1 << 14


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dense: bool
    on_host: bool
    hashed_on_device: bool
    # An inference tensor has no version, so nothing proves that it is unchanged.
    versioned: bool


forms: dict[object, Form] = {}
_dispatch_keys = torch._C._dispatch_keys


def form_of(tensor: Tensor) -> Form | None:
    """None for a tensor with no dense elements."""
    try:
        # The dispatch keys say the device's type, the layout, and whether it is conjugated or an inference tensor.
        key = (_dispatch_keys(tensor).raw_repr(), tensor.dtype, tensor.shape, tensor.stride())
    except RuntimeError:
        # Nested and compressed tensors have no shape or no strides.
        return None
    if (form := forms.get(key)) is None and plain(tensor) is not None:
        if len(forms) >= _MAX_FORMS:
            forms.clear()
        form = forms[key] = Form(
            dtype=dtype_name(tensor.dtype),
            shape=tuple(tensor.shape) or (1,),
            strides=tensor.stride() or (1,),
            dense=is_dense(tensor),
            on_host=tensor.is_cpu,
            hashed_on_device=_device.hashes_on_device(tensor),
            versioned=not tensor.is_inference(),
        )
    return form
