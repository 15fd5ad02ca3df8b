"""A quantized rollout is named, can be accepted, and hides nothing that is larger than it."""

import pytest
import torch
import torch.nn.functional as F

from paritycheck import compare
from tests.replay.kernels import gain, patch
from tests.replay.lab import Lab

LAYER = "transformer_blocks.0.ff.net.2"
BOTH = ["quantized", "rounding"]


def fp8(values, dim=None):
    scale = (values.abs().amax(dim, keepdim=True) if dim else values.abs().max()).float() / 448
    return (values.float() / scale).to(torch.float8_e4m3fn).float() * scale


def int8(values, dim=None):
    scale = (values.abs().amax(dim, keepdim=True) if dim else values.abs().max()).float() / 127
    return (values.float() / scale).round() * scale


def in_the_forward(of_weights, of_activations):
    def forward(layer, x):
        with torch.autocast("cpu", enabled=False):
            return F.linear(of_activations(x), of_weights(layer.weight), layer.bias.float()).to(x.dtype)

    return lambda layer: patch(layer, forward)


def widened_again(layer):
    layer.weight.data = fp8(layer.weight.data, -1).to(layer.weight.dtype)


def stored_in_fp8(layer):
    layer.register_buffer("weight_scale", layer.weight.detach().abs().max().float() / 448)
    layer.weight = torch.nn.Parameter((layer.weight.float() / layer.weight_scale).to(torch.float8_e4m3fn), False)
    in_the_forward(lambda weight: weight.float() * layer.weight_scale, torch.Tensor.float)(layer)


SCHEMES = {
    "by row": (in_the_forward(lambda w: fp8(w, -1), lambda x: fp8(x, -1)), "fp8 weights and fp8 activations"),
    "stored": (stored_in_fp8, "fp8 weights"),
    "by tensor": (in_the_forward(torch.Tensor.float, fp8), "fp8 activations"),
    "int8": (in_the_forward(lambda w: int8(w, -1), lambda x: int8(x, -1)), "int8 weights and int8 activations"),
    "widened": (widened_again, "fp8 weights"),
}
NAMES = [name if name == "by row" else pytest.param(name, marks=pytest.mark.extended) for name in SCHEMES]


def quantized(name):
    lab = Lab("attention in fp32")
    for block in lab.rollout.dit.transformer_blocks:
        for layer in (block.ff.net[0].proj, block.ff.net[2], block.attn.to_v):
            SCHEMES[name][0](layer)
    return lab


@pytest.mark.parametrize("name", NAMES)
def test_it_is_named_with_its_size_and_passes_only_by_its_id(tmp_path, name):
    dump = quantized(name).run(tmp_path / "dump")
    (finding,) = compare(dump, accept="rounding").standing
    assert (finding.cause, len(finding.sites)) == ("quantized", 6)
    assert f"with {SCHEMES[name][1]}:" in finding.summary and "% of a layer's output" in finding.summary
    assert compare(dump, accept=BOTH).verdict == "equivalent"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("path", [LAYER, pytest.param("transformer_blocks.1.attn", marks=pytest.mark.extended)])
def test_it_hides_no_larger_fault(tmp_path, name, path):
    gain(path, 1.06)((lab := quantized(name)).rollout.dit)
    result = lab.judge(tmp_path / "dump", accept=BOTH)
    assert (result.verdict, result.findings[0].site, result.findings[0].accepted) == ("mismatch", path, False)
