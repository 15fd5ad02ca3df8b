"""Weights under FSDP1, ZeRO-3 and DoRA, and a model that accelerate has prepared."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from paritycheck import attach, detach
from tests.hooks.support import ROOT, Toy, environment, events, sd3, sd3_inputs, sites, toy_inputs, weights

DEEPSPEED = ROOT / ".venv/deepspeed-0.16.4"
STACKS = [
    "fsdp1-flat",
    pytest.param("fsdp1-original", marks=pytest.mark.extended),
    pytest.param("zero3", marks=pytest.mark.versions),
]


@pytest.mark.parametrize("stack", STACKS)
def test_sharded_weights_are_read_whole_with_no_collective(out, tmp_path, stack):
    variables = environment(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    if stack == "zero3":
        variables["PYTHONPATH"] += f"{os.pathsep}{DEEPSPEED}"
    command = [sys.executable, Path(__file__).with_name("sharded_run.py"), tmp_path, stack]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    for rank in range(2):
        results = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert results["plain"][1] > 0 and all(result == results["plain"] for result in results.values())
    model = sd3()
    attach(model, out)
    model(**sd3_inputs(batch=1))
    (whole,) = events(out)
    for case in ("early", "late"):
        calls = [call for call in events(tmp_path / case) if call.folder.process.rank == 0]
        assert weights(calls[0]) == weights(whole) and calls[0].layout.modules == whole.layout.modules
        assert (calls[0].digests[:, -1] == whole.digests[:, -1]).all() and sites(calls[0]) == sites(whole)
        assert not any(call.folder.unread(call.record.weights) for call in calls)
        assert [(call.record.held, call.record.optimizer_steps) for call in calls] == [(True, n) for n in range(4)]
        assert len({call.record.weights for call in calls}) == 4
        assert [update.record.holds for update in events(tmp_path / case, "update")] == [(0,)] * 8
    assert {len(call.digests) for call in events(tmp_path / "half")} == {0, 1}


def test_a_weight_that_could_not_be_read_is_named(out):
    model = Toy()
    model.spare = torch.nn.Linear(2, 2, bias=False, device="meta")
    attach(model, out)
    model(*toy_inputs())
    del model.spare
    model(*toy_inputs())
    assert [call.folder.unread(call.record.weights) for call in events(out)] == [(("spare", "weight"),), ()]


def test_every_parameter_of_an_adapter_is_read(out):
    from peft import LoraConfig, get_peft_model

    for name, option in (("lora_magnitude_vector", "use_dora"), ("lora_B.bias", "lora_bias")):
        model = get_peft_model(Toy(), LoraConfig(r=2, target_modules=["proj"], **{option: True}))
        attach(model, out / option)
        model(*toy_inputs())
        detach()
        found = weights(events(out / option)[0])
        assert ("blocks.0.proj", name) in found and len(found) == len([*model.parameters(), *model.buffers()])


@pytest.mark.parametrize("wrapper", ["prepare", "hook"])
def test_a_model_is_recorded_after_accelerate_has_wrapped_it(out, request, wrapper):
    from accelerate import Accelerator
    from accelerate.hooks import ModelHook, add_hook_to_module
    from accelerate.state import AcceleratorState

    model, inputs = Toy(), toy_inputs()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if wrapper == "prepare":
        model, optimizer = Accelerator(cpu=True, mixed_precision="bf16").prepare(model, optimizer)
        request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    else:
        add_hook_to_module(model, ModelHook())
    expected = model(*inputs)
    for folder in ("first", "second"):
        attach(model, out / folder)
        assert torch.equal(model(*inputs), expected)
        optimizer.step()
        detach()
        assert torch.equal(model(*inputs), expected)
        (call,) = events(out / folder)
        assert call.record.held and "blocks.1.proj" in sites(call) and len(events(out / folder, "update")) == 1
        assert call.record.autocast == ("bfloat16" if wrapper == "prepare" else None)
