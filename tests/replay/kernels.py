"""Sound kernels that round in other ways, and faults. Each changes one side's SD3 in place."""

import math
import types

import torch
import torch.nn.functional as F
from diffusers.models.normalization import RMSNorm


def patch(module, function):
    module.forward = types.MethodType(function, module)


def no_autocast():
    return torch.autocast("cpu", enabled=False)


def attend_in_fp32(q, k, v, scale):
    with no_autocast():
        return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)


def attend_eagerly(q, k, v, scale):
    return ((q * scale) @ k.mT).softmax(-1).to(v.dtype) @ v


def attend_in_tiles(q, k, v, scale):
    """Two halves of the keys, each rounded and then weighted by its share of the softmax, as ring attention does."""
    with no_autocast():
        scores = (q.float() @ k.float().mT * scale).chunk(2, -1)
        parts = [
            (s.softmax(-1).to(v.dtype).float() @ one.float()).to(v.dtype)
            for s, one in zip(scores, v.chunk(2, -2), strict=True)
        ]
        shares = torch.stack([s.logsumexp(-1, keepdim=True) for s in scores]).softmax(0)
        return (shares * torch.stack(parts)).sum(0).to(q.dtype)


class Joint:
    """SD3's joint attention, with a choice of kernel and of projections."""

    kernel, fused, gain = None, False, 1.0

    def project(self, layers, x):
        if not self.fused:
            return [layer(x) for layer in layers]
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        weight, bias = (torch.cat([getattr(base, name) for base in bases]) for name in ("weight", "bias"))
        with no_autocast():
            halves = zip(x.float().chunk(2, -1), weight.float().chunk(2, -1), strict=True)
            parts = [*(sum(a @ b.T for a, b in halves) + bias).to(weight.dtype).chunk(3, -1)]
        for index, layer in enumerate(layers):
            if hasattr(layer, "lora_A") and not layer.merged:
                parts[index] = parts[index] + layer.lora_B.default(layer.lora_A.default(x)) * layer.scaling["default"]
        return parts

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        def heads(layers, x):
            return [one.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for one in self.project(layers, x)]

        q, k, v = heads([attn.to_q, attn.to_k, attn.to_v], hidden_states)
        q, k = attn.norm_q(q), attn.norm_k(k)
        a, b, c = heads([attn.add_q_proj, attn.add_k_proj, attn.add_v_proj], encoder_hidden_states)
        q, k, v = (torch.cat(two, 2) for two in ((q, attn.norm_added_q(a)), (k, attn.norm_added_k(b)), (v, c)))
        scale = self.gain / math.sqrt(q.shape[-1])
        mixed = self.kernel(q, k, v, scale) if self.kernel else F.scaled_dot_product_attention(q, k, v, scale=scale)
        image, text = mixed.transpose(1, 2).flatten(2).tensor_split([hidden_states.shape[1]], 1)
        return attn.to_out[1](attn.to_out[0](image)), text if attn.context_pre_only else attn.to_add_out(text)


def attention(dit, blocks=slice(None), **settings):
    for block in dit.transformer_blocks[blocks]:
        if not isinstance(block.attn.processor, Joint):
            block.attn.set_processor(Joint())
        vars(block.attn.processor).update(settings)


def each(dit, kind, function):
    for name, module in dit.named_modules():
        if type(module) is kind and "lora_" not in name:
            patch(module, function)


def _modulate_once(norm, x, timestep=None, class_labels=None, hidden_dtype=None, emb=None):
    shift, scale, *rest = norm.linear(norm.silu(emb)).chunk(6, 1)
    normed = F.layer_norm(x.float(), x.shape[-1:], eps=norm.norm.eps)
    return ((normed * (1 + scale.float()[:, None]) + shift.float()[:, None]).to(x.dtype), *rest)


def rms_once(norm, x, eps=None):
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), eps or norm.eps).to(x.dtype)


def _rms_in_half(norm, x):
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + norm.eps).to(x.dtype) * norm.weight


def _partial_sums(linear, x):
    """Four shards, each rounded before they are added, as in tensor parallelism."""
    parts = [F.linear(a, b) for a, b in zip(x.chunk(4, -1), linear.weight.chunk(4, -1), strict=True)]
    return (parts[0] + parts[1]) + (parts[2] + parts[3]) + linear.bias


def _gelu_by_hand(module, x):
    x = module.proj(x)
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.float().pow(3).to(x.dtype))))


def _in_chunks(ff, x):
    return torch.cat([type(ff).forward(ff, part) for part in x.chunk(2, 1)], 1)


KERNELS = {
    "attention in fp32": lambda dit: attention(dit, kernel=attend_in_fp32),
    "eager attention": lambda dit: attention(dit, kernel=attend_eagerly),
    "tiled attention": lambda dit: attention(dit, kernel=attend_in_tiles),
    "fused qkv": lambda dit: attention(dit, fused=True),
    "fused modulation": lambda dit: [patch(block.norm1, _modulate_once) for block in dit.transformer_blocks],
    "rms norm in fp32": lambda dit: each(dit, RMSNorm, rms_once),
    "rms norm in half": lambda dit: each(dit, RMSNorm, _rms_in_half),
    "split bias": lambda dit: each(dit, torch.nn.Linear, lambda linear, x: F.linear(x, linear.weight) + linear.bias),
    "partial sums": lambda dit: [patch(block.ff.net[2], _partial_sums) for block in dit.transformer_blocks],
    "gelu by hand": lambda dit: [patch(block.ff.net[0], _gelu_by_hand) for block in dit.transformer_blocks],
    "chunked feed-forward": lambda dit: [patch(block.ff, _in_chunks) for block in dit.transformer_blocks],
}
# What a GPU engine typically has.
USUAL = ("attention in fp32", "fused qkv", "fused modulation", "rms norm in fp32")


def change_output(path, change):
    """A fault in the last tensor that a module returns."""

    def hook(module, args, output):
        return (*output[:-1], change(output[-1])) if isinstance(output, tuple) else change(output)

    return lambda dit: dit.get_submodule(path).register_forward_hook(hook)


def gain(path, factor=1.01):
    return change_output(path, lambda x: (x.float() * factor).to(x.dtype))


def with_outliers(dit):
    """A few channels 1,000 times the rest: in both residual streams, and within each attention and feed-forward."""
    with torch.no_grad():
        for layer in (dit.pos_embed.proj, dit.context_embedder):
            layer.bias[3] = 600
            layer.weight[17] *= 1000
        for block in dit.transformer_blocks:
            for first, second in ((block.ff.net[0].proj, block.ff.net[2]), (block.attn.to_v, block.attn.to_out[0])):
                first.weight[5] *= 1000
                second.weight[:, 5] /= 1000
            # As in a trained model, the modulation brings the other channels back to their size.
            for norm in (block.norm1, block.norm1_context):
                width = norm.linear.in_features
                scale = slice(width, 2 * width) if len(norm.linear.bias) > 2 * width else slice(width)
                norm.linear.bias[scale] += 100
                norm.linear.bias[scale][[3, 17]] = -0.8
