"""The arithmetic that a replay runs in, whatever dtypes the model's code asks for."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paritycheck.numerics.devices import Product
from paritycheck.numerics.dtypes import epsilon

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_FACTS = ("dtype", "device", "shape", "ndim", "size", "dim", "numel", "is_floating_point", "requires_grad")
_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
_MATMULS = ("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot")
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
# The most attention scores that are held at once.
_SCORES_ON_A_CPU, _SCORES = 1 << 21, 1 << 26
_MARK = "_paritycheck_activation"
_COARSENED = "_paritycheck_coarsened"


def is_activation(tensor: Tensor) -> bool:
    """Whether a parameter went into it. Positions, frequencies and timesteps are never held in half precision."""
    return _MARK in tensor.__dict__


def as_activation(tensor: Tensor) -> Tensor:
    tensor.__dict__[_MARK] = True
    return tensor


def coarsened_to(tensor: Tensor) -> str | None:
    """The precision of a reduced product, such as one in TF32, that went into it since it was last forced."""
    return tensor.__dict__.get(_COARSENED)


def _product_kind(name: str) -> Product | None:
    if name.startswith("conv"):
        return "convolution"
    return "matmul" if name in _MATMULS or "attention" in name else None


def _has_no_kernel(query: Tensor) -> bool:
    """Whether torch's own attention would hold all its scores at once."""
    return query.dim() != 4 or (query.dtype is torch.float64 and not query.is_cpu)


def _rounded(tensor: Tensor, dropped: int) -> Tensor:
    """To nearest even, in place. The exponent keeps its range, since no sound kernel overflows."""
    if tensor.dtype is torch.float32 and dropped == _DROPPED_BITS["bfloat16"]:
        return tensor.copy_(tensor.to(torch.bfloat16))
    if dropped and tensor.dtype is torch.float32:
        bits = tensor.view(torch.int32)
        odd = bits.bitwise_right_shift(dropped).bitwise_and_(1)
        bits.add_(odd.add_((1 << dropped - 1) - 1)).bitwise_and_(-1 << dropped)
    return tensor


class Arithmetic(TorchFunctionMode):
    """Computes in `dtype`, and reads each weight only when an operator takes it.

    With `rounds_to`, it stands for a plain implementation in that dtype: every activation is rounded as it is made,
    and so are the operands of the `reduced` products.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        weights: Mapping[int, Callable[[], Tensor]],
        rounds_to: str | None,
        reduced: Mapping[Product, str],
    ) -> None:
        super().__init__()
        self._reduced = reduced
        self.dtype = dtype
        # By the id of its placeholder in the model.
        self._weights = weights
        self._dropped = _DROPPED_BITS.get(rounds_to or "", 0)
        self._rounds = rounds_to is not None
        # Code asks for fp64 where fp32 is too coarse, as for large angles. A plain fp32 kernel would not.
        self._kept = () if rounds_to == "float32" else (torch.float64, torch.complex128)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _FACTS:
            return func(*args, **kwargs or {})
        taken: list[Tensor] = []
        # To view a tensor as another dtype is to read its bits.
        args = self._prepare(args, taken, dtypes=name != "view")
        kwargs = {key: self._prepare(value, taken, dtypes=name != "view") for key, value in (kwargs or {}).items()}
        if func in _CASTS:
            func, args = Tensor.to, (args[0], self.dtype)
        active = any(map(is_activation, taken))
        kind = _product_kind(name) if self._reduced else None
        coarser = [dtype for dtype in map(coarsened_to, taken) if dtype]
        if kind and kind in self._reduced:
            coarser.append(self._reduced[kind])
            dropped = _DROPPED_BITS[self._reduced[kind]]
            args = [
                _rounded(one.clone(), dropped) if isinstance(one, Tensor) and one.dim() > 1 else one for one in args
            ]
        if active and func is F.scaled_dot_product_attention and (self._rounds or _has_no_kernel(taken[0])):
            result = self._attention(*args, **kwargs)
        elif active and self._dropped and func in _PRODUCTS:
            result = self._product(func, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if name == "__setitem__" and active:
            as_activation(args[0])
        result = self._finish(result, name, taken, active)
        made = args[:1] if name == "__setitem__" else result if type(result) in (tuple, list) else (result,)
        for one in made if coarser else ():
            if isinstance(one, Tensor):
                one.__dict__[_COARSENED] = max(coarser, key=epsilon)
        return result

    def _finish(self, value: Any, name: str, taken: list[Tensor], active: bool) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._finish(item, name, taken, active) for item in value)
        if not isinstance(value, Tensor):
            return value
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        shared = value._is_view() or name in ("detach", "__get__") or any(value is one for one in taken)
        value = self._widened(value)
        if active and (in_place or not shared):
            self._round(value)
        return as_activation(value) if active else value

    def _prepare(self, value: Any, taken: list[Tensor], dtypes: bool) -> Any:
        if isinstance(value, Tensor):
            tensor = self._weights[id(value)]() if id(value) in self._weights else value
            wide = self._widened(tensor)
            taken.append(as_activation(wide) if is_activation(tensor) else wide)
            return wide
        if type(value) in (tuple, list):
            return type(value)(self._prepare(item, taken, dtypes) for item in value)
        narrow = isinstance(value, torch.dtype) and value.is_floating_point and value not in self._kept
        return self.dtype if dtypes and narrow else value

    def _widened(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in self._kept:
            return tensor
        if tensor.is_complex():
            return tensor.to(_COMPLEX[self.dtype])
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _round(self, tensor: Tensor) -> Tensor:
        return _rounded(tensor, self._dropped)

    def _product(
        self, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """With the bias added in a step of its own."""
        result = self._round(func(self._round(input.clone()), weight, None, *args, **kwargs))
        spatial = 0 if func is F.linear else weight.dim() - 2
        return result if bias is None else result + bias.reshape(-1, *[1] * spatial)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Eager attention, whose rounded scores make it the least accurate of the sound kernels."""
        if enable_gqa:
            key, value = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (key, value))
        queries, keys = query.shape[-2], key.shape[-2]
        most = _SCORES_ON_A_CPU if query.is_cpu else _SCORES
        step = max(most // (math.prod(query.shape[:-2]) * keys or 1), 1)
        parts, key, value = [], key.contiguous(), value.contiguous()
        for start in range(0, queries, step):
            scores = self._round(query[..., start : start + step, :] @ key.transpose(-1, -2))
            scores = self._round(scores.mul_(query.shape[-1] ** -0.5 if scale is None else scale))
            mask = attn_mask
            if is_causal:
                mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(start)
            elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
                mask = mask[..., start : start + step, :]
            if mask is not None:
                scores = (
                    torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else self._round(scores + mask)
                )
            parts.append(self._round(scores.softmax(-1) if mask is None else scores.softmax(-1).nan_to_num_()) @ value)
        return torch.cat(parts, -2)
