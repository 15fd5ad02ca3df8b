import pytest
import torch

import paritycheck
from paritycheck.precision import InputDtypePolicy, autocast


def inputs():
    cond = {"text": torch.randn(2, 3), "mask": torch.ones(2, dtype=torch.int64), "nested": [torch.randn(2)], "size": 4}
    return {"latents": torch.randn(2, 4), "cond": cond, "timestep": torch.tensor([857.6923], dtype=torch.float64)}


@pytest.mark.parametrize("policy", [InputDtypePolicy(), InputDtypePolicy(latents=None, cond=None, timestep=None)])
def test_the_base_policy_passes_everything_through(policy):
    given = inputs()
    assert all(out is before for out, before in zip(policy.apply(**given, dtype="bf16"), given.values(), strict=True))
    assert policy == paritycheck.InputDtypePolicy()


@pytest.mark.parametrize("forward", ["fp16", torch.float16])
def test_only_floating_tensors_at_the_top_level_are_cast(forward):
    given = inputs()
    policy = InputDtypePolicy(latents="default", cond="bf16", timestep="fp32")
    latents, cond, timestep = policy.apply(**given, dtype=forward)
    assert (latents.dtype, cond["text"].dtype, timestep.dtype) == (torch.float16, torch.bfloat16, torch.float32)
    assert torch.equal(latents, given["latents"].half())
    assert all(cond[name] is given["cond"][name] for name in ("mask", "nested", "size"))
    assert given["cond"]["text"].dtype == torch.float32


def test_family_defaults_and_overrides():
    assert InputDtypePolicy.for_family("sd3") == InputDtypePolicy(latents="default", timestep="fp32")
    assert InputDtypePolicy.for_family("ltx2") == InputDtypePolicy(latents="default", cond="default")
    assert InputDtypePolicy.for_family("sd3", timestep=None) == InputDtypePolicy(latents="default")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: InputDtypePolicy(latents="half"), "latents is 'half'. Choose one of none, default"),
        (lambda: InputDtypePolicy.from_mapping({"timesteps": "fp32"}), "nearest known key is 'timestep'"),
        (lambda: InputDtypePolicy.for_family("sd4"), "Choose one of sd3"),
        (lambda: InputDtypePolicy().apply(**inputs(), dtype="fp8"), "not a known dtype"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(paritycheck.InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("dtype", "enabled", "result"),
    [
        ("fp16", True, torch.float16),
        ("bf16", True, torch.bfloat16),
        ("fp32", True, torch.float32),
        ("fp16", False, torch.float32),
    ],
)
def test_autocast_overrides_an_enclosing_one(dtype, enabled, result):
    with torch.autocast("cpu", torch.bfloat16), autocast("cpu", dtype, enabled=enabled):
        assert torch.nn.Linear(2, 2)(torch.ones(1, 2)).dtype == result
