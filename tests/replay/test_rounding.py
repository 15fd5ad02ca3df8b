"""Sound kernels are equivalent, and a fault behind them is the first finding."""

import pytest
import torch

from paritycheck import compare
from tests.replay.kernels import KERNELS, USUAL, attention, change_output, gain, patch, rms_once
from tests.replay.lab import Lab, make_dit

BLOCK = "transformer_blocks.0"
HALVES = [torch.bfloat16, torch.float16]
# One of each kind, and each the least accurate of its kind.
WORST = [name for name in KERNELS if name not in ("attention in fp32", "tiled attention", "rms norm in fp32")]
# These leave every module of the engine in use.
UNFUSED = ("attention in fp32", "rms norm in fp32", "split bias")
MODULES = [
    name
    for name, module in make_dit(0, torch.float32).named_modules()
    if name and not ("lora_" in name or "base_layer" in name or isinstance(module, torch.nn.ModuleList))
]


def first_finding(lab, tmp_path, fault, side="rollout"):
    fault(getattr(lab, side).dit)
    result = lab.judge(tmp_path)
    assert result.verdict == "mismatch"
    assert not result.findings[0].accepted
    return result.findings[0]


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(name, marks=[pytest.mark.extended] * (name in WORST)) for name in KERNELS if name != "fused qkv"],
)
def test_a_sound_kernel_is_equivalent(tmp_path, kernel):
    result = Lab(kernel, "fused qkv" if "attention" in kernel else kernel).judge(tmp_path)
    assert (result.verdict, result.acceptance.rows_replayed) == ("equivalent", 2)
    assert all(finding.accepted for finding in result.findings)


@pytest.mark.parametrize(
    ("dtype", "outliers"), [(torch.bfloat16, False), *((dtype, True) for dtype in (*HALVES, torch.float32))], ids=str
)
def test_sound_kernels_together_are_equivalent(tmp_path, dtype, outliers):
    result = Lab(*WORST, dtype=dtype, outliers=outliers).judge(tmp_path)
    assert result.verdict == "equivalent"
    assert result.acceptance.sensitivity.worst < 0.01


@pytest.mark.extended
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("seed", range(100))
def test_no_seed_gives_a_false_alarm(tmp_path, seed, dtype):
    names = list(KERNELS)
    for number, kernels in enumerate((WORST if seed % 2 else USUAL, [names[seed % len(names)]])):
        result = Lab(*kernels, seed=seed, dtype=dtype, outliers=seed % 4 > 1).judge(tmp_path / str(number))
        assert result.verdict in ("equivalent", "parity")


def test_the_trainer_may_have_the_worse_kernels(tmp_path):
    lab = Lab(*USUAL)
    for name in ("eager attention", "partial sums", "split bias"):
        KERNELS[name](lab.train.dit)
    result = lab.judge(tmp_path)
    assert result.verdict == "equivalent"
    errors = {one.kind: one.errors for one in result.acceptance.accuracy}
    assert errors["Attention"][0] > 1.2 * errors["Attention"][1]


QUICK = ["pos_embed.proj", "time_text_embed.time_proj", f"{BLOCK}.attn.norm_k", f"{BLOCK}.attn.to_out.0", BLOCK]


@pytest.mark.parametrize("outliers", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    "path", [path if path in QUICK else pytest.param(path, marks=pytest.mark.extended) for path in MODULES]
)
def test_one_percent_in_any_module_is_found_there(tmp_path, path, outliers):
    finding = first_finding(Lab(*UNFUSED, outliers=outliers), tmp_path, gain(path))
    assert (finding.site, "too large" in finding.summary) == (path, True)


def test_faults_in_two_layers_whose_names_differ_by_a_digit_are_two_findings(tmp_path):
    lab, paths = Lab(*UNFUSED), [f"time_text_embed.timestep_embedder.linear_{number}" for number in (1, 2)]
    for path in paths:
        gain(path, 1.02)(lab.rollout.dit)
    assert [finding.sites for finding in lab.judge(tmp_path).standing] == [(path,) for path in paths]


def scaled(index):
    def change(x):
        x = x.clone()
        x[index] *= 1.1
        return x

    return change


def noisy(x):
    return (x * (1 + 0.01 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))).to(x.dtype)


def truncated(linear, x):
    with torch.autocast("cpu", enabled=False):
        exact = torch.nn.functional.linear(x.float(), linear.weight.float(), linear.bias.float())
    return (exact.view(torch.int32) & -65536).view(torch.float32).to(x.dtype)


def hidden_eps(eps):
    return lambda dit: patch(dit.transformer_blocks[0].attn.norm_q, lambda norm, x: rms_once(norm, x, eps))


FAULTS = {
    "attention scale": (lambda dit: attention(dit, slice(1), gain=1.05), f"{BLOCK}.attn", "is off by"),
    "eps in the code": (hidden_eps(1e-2), f"{BLOCK}.attn.norm_q", "too small"),
    "eps as a setting": (
        lambda dit: setattr(dit.transformer_blocks[1].norm2, "eps", 1e-5),
        "transformer_blocks.1.norm2",
        "eps",
    ),
    "noise": (change_output(f"{BLOCK}.ff", noisy), f"{BLOCK}.ff", "is off by"),
    "one token": (change_output(f"{BLOCK}.ff", scaled((slice(None), 7))), f"{BLOCK}.ff", "in token 7"),
    "one channel": (change_output(f"{BLOCK}.ff", scaled((..., 9))), f"{BLOCK}.ff", "in channel 9"),
    "truncation": (lambda dit: patch(dit.transformer_blocks[0].ff.net[2], truncated), f"{BLOCK}.ff.net.2", "too small"),
    "overflow": (
        change_output("proj_out", lambda x: x.index_fill(2, torch.tensor(3), torch.inf)),
        "proj_out",
        "infinity",
    ),
    "weight": (
        lambda dit: dit.transformer_blocks[1].ff.net[2].bias.data[0].add_(0.01),
        "transformer_blocks.1.ff.net.2",
        "bias",
    ),
}


@pytest.mark.parametrize("outliers", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_behind_rounding_is_the_first_finding(tmp_path, name, outliers):
    fault, site, words = FAULTS[name]
    if outliers and name == "eps in the code":
        # Most of the norm's inputs are then so large that eps moves only the smallest tokens.
        words = "in token"
    finding = first_finding(Lab(*USUAL, outliers=outliers), tmp_path, fault)
    assert (finding.site, words in finding.summary) == (site, True), finding.summary


def test_a_bias_far_below_one_ulp_is_found(tmp_path):
    finding = first_finding(Lab(*USUAL), tmp_path, hidden_eps(1.5e-3))
    assert (finding.site, "evenly across its elements" in finding.summary) == (f"{BLOCK}.attn.norm_q", True)


def test_a_fault_is_given_its_size_and_its_side(tmp_path):
    finding = first_finding(Lab(*USUAL, dtype=torch.float16), tmp_path, gain(f"{BLOCK}.ff"), "train")
    assert finding.summary.startswith("The trainer's output is 1.0% too large; ")


def test_an_fp32_run_is_held_to_fp32(tmp_path):
    assert first_finding(Lab(*USUAL, dtype=torch.float32), tmp_path, gain(f"{BLOCK}.ff", 1.0001)).site == f"{BLOCK}.ff"


def test_a_fault_in_a_fused_module_is_found_in_its_parent(tmp_path):
    def fault(dit):
        projected = dit.transformer_blocks[0].attn.processor.project
        dit.transformer_blocks[0].attn.processor.project = lambda *given: [one * 1.01 for one in projected(*given)]

    finding = first_finding(Lab(*USUAL), tmp_path, fault)
    assert (finding.site, f"{BLOCK}.attn.to_q" in " ".join(finding.evidence)) == (f"{BLOCK}.attn", True)


class WithoutTheSecond(torch.nn.ModuleList):
    def __iter__(self):
        return iter([self[0], self[2]])


@pytest.mark.parametrize("called", [False, True])
def test_a_skipped_block_is_named(tmp_path, called):
    def skip(dit):
        if called:
            patch(
                dit.transformer_blocks[1],
                lambda _, hidden_states, encoder_hidden_states, **__: (encoder_hidden_states, hidden_states),
            )
        else:
            dit.transformer_blocks.__class__ = WithoutTheSecond

    finding = first_finding(Lab(*USUAL, blocks=3), tmp_path, skip)
    assert (finding.cause, finding.site) == ("skipped", "transformer_blocks.1")


def test_a_timestep_rounded_within_the_model_is_more_than_rounding(tmp_path):
    def fault(dit):
        dit.time_text_embed.register_forward_pre_hook(lambda _, args: (args[0].bfloat16().float(), *args[1:]))

    finding = first_finding(Lab(*USUAL), tmp_path, fault)
    assert (finding.cause, finding.site) == ("compute-dtype", "time_text_embed.time_proj")
    assert "train 952.70001, rollout 952" in finding.summary
    assert compare(tmp_path, accept=["rounding", "compute-dtype"]).verdict == "equivalent"
