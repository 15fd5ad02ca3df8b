"""How a family makes diffusers' DiT round where an engine's does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """`forward` takes the module first, and can reach the original as `type(module).forward`."""
    # A bound method, unlike a closure, follows the module into a deep copy.
    module.forward = MethodType(forward, module)


def accumulate_lora(dit: Any) -> None:
    """vLLM-Omni folds the scale into B, and adds the product to the layer's output before it rounds either."""
    from peft.tuners.lora import Linear

    for module in dit.modules():
        if isinstance(module, Linear):
            replace_forward(module, _accumulated)


def _accumulated(layer: Any, x: Tensor) -> Tensor:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or layer.merged or any(layer.use_dora[n] or layer.lora_bias[n] for n in names):
        return type(layer).forward(layer, x)
    output = layer.base_layer(x)
    rows = output.flatten(0, -2)
    for name in names:
        down, up = (factor[name].weight.to(rows.dtype) for factor in (layer.lora_A, layer.lora_B))
        narrow = layer.lora_dropout[name](x).flatten(0, -2).to(rows.dtype) @ down.T
        rows = rows.addmm(narrow, (up * layer.scaling[name]).T)
    return rows.view_as(output)


def attend_text_first(
    attn: Any, text: Sequence[Tensor], image: Sequence[Tensor], mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Joint attention and its output projections. Each stream is q, k and v, as (batch, tokens, heads, width)."""
    from torch import cat
    from torch.nn.functional import scaled_dot_product_attention

    query, key, value = (cat(streams, 1).transpose(1, 2) for streams in zip(text, image, strict=True))
    joint = scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
    words, patches = joint.split([text[0].shape[1], image[0].shape[1]], 1)
    for layer in attn.to_out:
        patches = layer(patches)
    return patches, words if attn.to_add_out is None else attn.to_add_out(words)
