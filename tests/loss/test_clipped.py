"""A loss that clips its on-policy samples before any update."""

import json
import re

import pytest
import torch

import paritycheck
from tests.loss import lab
from tests.loss.test_ratio import causes, said


def rounding_otherwise(model):
    """The trainer's last layer adds up its products in two halves, as another kernel might."""
    layer = model.out

    def forward(x):
        if not torch.is_grad_enabled():
            return torch.nn.functional.linear(x, layer.weight, layer.bias)
        first, second = map(torch.nn.functional.linear, x.chunk(2, -1), layer.weight.chunk(2, -1))
        return first + second + layer.bias.to(first.dtype)

    layer.forward = forward


@pytest.mark.parametrize("taps", ["both", "rollout", "none"])
def test_a_rounded_latent_under_a_narrow_range_and_each_way_out(judge, taps):
    options = {"dtype": "bfloat16", "taps": taps}
    result = judge(clip=1e-5, **options)
    assert result.verdict == "mismatch" and len(result.findings) == 1, said(result)
    assert causes(result)[0] in ("rounded-after-scoring", "clipped")
    wide = float(re.search(r"widen the clip range to ([\d.e-]+)\.$", result.findings[0].fix)[1])
    for mended in (judge(clip=wide, **options), judge(clip=1e-5, recompute=True, **options)):
        assert (mended.verdict, mended.warnings) == ("parity", ()), said(mended)


def test_it_is_a_mismatch_whatever_else_was_accepted(dump):
    folder = dump(dtype="bfloat16", taps="both", clip=1e-5)
    result = paritycheck.compare(folder, accept=["rounded-after-scoring", "rounding"])
    assert (result.verdict, [one.cause for one in result.standing]) == ("mismatch", ["clipped"])
    assert paritycheck.compare(folder, accept=["rounded-after-scoring", "clipped"]).verdict == "equivalent"


def test_it_is_told_beside_mere_rounding_and_not_beside_a_fault(judge):
    result = judge(dtype="bfloat16", taps="none", clip=1e-5, prepare=rounding_otherwise)
    assert causes(result) == ["kernel", "clipped"] and "align the two sides' kernels" in result.findings[1].fix
    assert causes(judge(taps="both", fault="shuffled")) == ["old-log-prob"]


def test_a_few_clipped_samples_are_a_warning(judge):
    options = {"dtype": "bfloat16", "taps": "both", "batch": 8}
    largest = judge(**options).loss.ratio.largest
    # The range reaches twice as far above 1 as below, so one of these two just leaves out the furthest sample.
    result = next(one for share in (0.99, 0.495) if (one := judge(clip=largest * share, **options)).loss.ratio.clipfrac)
    assert 0.01 < result.loss.ratio.clipfrac <= 0.1, said(result)
    assert result.verdict == "parity" and any(warning.startswith("clipped: ") for warning in result.warnings)


def test_a_standard_that_claims_parity_for_a_spoiled_run_opens_and_the_run_fails(tmp_path):
    lab.capture(dump := tmp_path / "dump", fault="detached")
    paritycheck.record(dump, standard=(standard := tmp_path / "standard.json"), accept="untrained-weights")
    stored = json.loads(standard.read_text())
    standard.write_text(json.dumps(stored | {"accept": []}))
    result = paritycheck.compare(dump, standard=standard)
    assert stored["portable"]["parity"] and (result.verdict, causes(result)) == ("mismatch", ["untrained-weights"])


@pytest.mark.parametrize(
    ("dtype", "fault", "cause"),
    [
        ("float32", "shuffled", "old-log-prob"),
        ("float32", "noise-level", "schedule"),
        ("bfloat16", "noise-level", "schedule"),
    ],
)
def test_behind_other_kernels_and_with_no_tap_a_fault_is_not_told_as_a_narrow_range(judge, dtype, fault, cause):
    result = judge(dtype=dtype, taps="none", fault=fault, prepare=rounding_otherwise)
    assert causes(result) == [cause, "kernel"], said(result)


def test_behind_other_kernels_and_with_no_tap_a_wide_range_hides_no_fault(judge):
    options = {"taps": "none", "clip": 0.9, "prepare": rounding_otherwise}
    assert causes(judge(fault="shuffled", **options)) == ["old-log-prob", "kernel"]
    assert causes(healthy := judge(**options)) == ["kernel"] and healthy.loss.ratio.judged == 16
