"""vLLM-Omni on two workers, against itself on one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import paritycheck
from paritycheck.families import family_named
from tests.hooks.support import PARITYCHECK, environment, events

pytestmark = pytest.mark.omni


def run(folder, degrees):
    out = folder / f"dump-{'-'.join(degrees)}"
    program = f"{sys.executable} {Path(__file__).with_name('workers.py')} {folder}"
    ranks = [f"{program} {rank} '{json.dumps(degrees)}'" for rank in range(2 if degrees else 1)]
    command = [PARITYCHECK, "dump", "--out", out, "--values", "all", "--", "sh", "-c", " & ".join(ranks) + " && wait"]
    subprocess.run(command, env=environment(MKL_CBWR="COMPATIBLE"), check=True, timeout=600)
    return out


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    torch.manual_seed(0)
    family_named("qwen-image").replay.build(folder / "model", {})
    (folder / "adapter").mkdir()
    layer = "base_model.model.transformer.transformer_blocks.0.attn.to_k"
    factors = {f"{layer}.lora_A.weight": torch.randn(6, 64) / 8, f"{layer}.lora_B.weight": torch.randn(64, 6) / 8}
    save_file(factors, folder / "adapter" / "adapter_model.safetensors")
    (folder / "adapter" / "adapter_config.json").write_text('{"r": 6, "lora_alpha": 7, "target_modules": ["to_k"]}')
    return run(folder, {})


def test_each_cfg_rank_runs_one_branch(whole):
    out = run(whole.parent, {"cfg_parallel_size": 2})
    places = {(call.layout.parallel["cfg"], call.record.branch) for call in events(out)}
    assert places == {((0, 2), "positive"), ((1, 2), "negative")}
    assert paritycheck.compare(whole, out).verdict == "parity"


@pytest.mark.parametrize(("setting", "axis"), [("tensor_parallel_size", "tp"), ("ulysses_degree", "sp")])
def test_shards_are_joined_and_differ_by_rounding_at_most(whole, setting, axis):
    out = run(whole.parent, {setting: 2})
    assert {call.layout.parallel[axis] for call in events(out)} == {(0, 2), (1, 2)}
    result = paritycheck.compare(whole, out)
    assert result.rows.paired >= 2
    assert {finding.cause for finding in result.findings} <= {"kernel"}
    assert "transformer_blocks.0.attn.to_k" in {site.site for site in result.sites}
