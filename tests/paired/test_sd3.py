"""The SD3 recipes, on the real engine and a real FSDP2 trainer."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

import paritycheck
from paritycheck.families import family_named
from paritycheck.paired.align import align_recipe
from paritycheck.paired.recipe.load import changed, load_recipe

pytestmark = pytest.mark.engine

CLI = [sys.executable, str(Path(__file__).parents[2] / "cli.py")]
SMALL = ("rollout.prompts=a cube", "rollout.steps=4", "rollout.sde_steps=1", "train.ranks=1")
MISALIGNED = ("policy.latents=bf16", "policy.cond=bf16", "policy.timestep=default", "lora.sync=merge")


def cli(*arguments):
    return subprocess.run([*CLI, *map(str, arguments)], capture_output=True, text=True)


def updates(dump):
    lines = map(json.loads, (dump / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["step_key"] == "train/step"]


@dataclass
class Demo:
    dump: Path
    standard: Path
    listened_on: set[str]
    processes: set[psutil.Process]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    found = Demo(folder / "dump", folder / "standard.json", set(), set())
    with psutil.Popen([*CLI, "dump", "--out", str(found.dump)]) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                for process in run.children(recursive=True):
                    found.processes.add(process)
                    found.listened_on |= {c.laddr.ip for c in process.net_connections("tcp") if c.status == "LISTEN"}
            time.sleep(1)
    assert run.returncode == 0
    assert cli("record", found.dump, "--standard", found.standard).returncode == 0
    return found


def test_the_default_recipe_is_bit_exact(demo, standards):
    result = paritycheck.compare(demo.dump, standard=standards / "sd3-fp16.json", portable=True)
    assert result.verdict == "parity"
    assert result.tensors.bit_exact == result.tensors.compared >= 2680
    assert (result.rows.paired, result.rows.not_judged, result.coverage.step_observed) == (16, 0, True)
    entered = {entry.site: set(entry.dtypes) for entry in result.entry_dtypes}
    arguments = ("hidden_states", "timestep", "encoder_hidden_states")
    assert [entered[f"input.{name}"] for name in arguments] == [{"float16"}, {"float32"}, {"float32"}]


def test_the_run_stays_on_loopback_and_leaves_only_its_dump(demo):
    assert demo.listened_on == {"127.0.0.1"}
    assert len(demo.processes) >= 5
    alive = psutil.wait_procs(demo.processes, timeout=2)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert load_recipe(demo.dump / "recipe.toml") == load_recipe("sd3-fp16")
    assert {path.name for path in (demo.dump / "logs").iterdir()} == {"engine.log", "trainer.log"}
    assert [update["train/grad_norm"] > 0 for update in updates(demo.dump)] == [True, True]


@pytest.fixture(scope="module")
def fp16(bench, demo):
    with bench("sd3-fp16") as running:
        # Later trainers add rollouts to the engine's dump, so the standard is checked first.
        running.repeat = paritycheck.compare(*running.train(), standard=demo.standard)
        yield running


def test_a_second_run_meets_the_standard_of_the_first(fp16):
    assert fp16.repeat.verdict == "parity"


@pytest.mark.parametrize(
    ("overrides", "cause", "site"),
    [
        (("policy.timestep=default", "rollout.count=1"), "input-cast", "input.timestep"),
        (("policy.latents=bf16", "rollout.count=1"), "input-cast", "input.hidden_states"),
        (("lora.sync=merge",), "lora-merge", "transformer_blocks.0.attn.to_q"),
    ],
    ids=["timestep", "latents", "merge"],
)
def test_a_wrong_setting_fails_at_its_site(fp16, overrides, cause, site):
    done = cli("compare", *fp16.train(*SMALL, *overrides), "--json", "-")
    result = json.loads(done.stdout)
    assert (done.returncode, result["first_divergence"]) == (1, site)
    assert (result["findings"][0]["cause"], result["findings"][0]["site"]) == (cause, site)


def test_cps_steps_in_a_window_with_an_off_policy_update(fp16):
    settings = ("rollout.sde_type=cps", "rollout.sde_steps=0,2", "train.updates=2", "rollout.reward=plants:redness")
    dumps = fp16.train(*SMALL, *settings, "seed=5")
    result = paritycheck.compare(*dumps)
    assert (result.verdict, result.rows.paired, result.rows.off_policy) == ("parity", 8, 8)
    assert [update["train/model_output_max_abs_diff"] > 0 for update in updates(dumps[1])] == [False, True] * 2


@pytest.mark.extended
@pytest.mark.parametrize("overrides", [("rollout.guidance_scale=1",), ("rollout.sde_steps=0,3",)])
def test_no_cfg_and_the_ends_of_the_schedule(fp16, overrides):
    assert fp16.compare(*SMALL, *overrides, "seed=6").verdict == "parity"


@pytest.mark.extended
def test_joint_cfg_differs_at_most_by_its_batch_shape(fp16):
    result = fp16.compare(*SMALL, "train.cfg=joint", "train.micro_batch=2", "seed=7")
    assert result.rows.paired == 8
    assert {finding.cause for finding in result.findings} <= {"batch-shape"}


@pytest.mark.extended
def test_a_gather_rule_reaches_the_forward(fp16):
    result = fp16.compare(*SMALL, "train.gather.*.attn.norm_k=fp32", "rollout.count=1", "seed=8")
    assert result.findings[0].site == "transformer_blocks.0.attn.norm_k"


def test_align_derives_the_published_policy(fp16, tmp_path):
    wanted = changed(fp16.engine.recipe, [*SMALL, "seed=9"])
    alignment = align_recipe(
        changed(wanted, MISALIGNED), tmp_path, lambda recipe, dumps: paritycheck.compare(*dumps), print, fp16.engine
    )
    assert alignment.result.verdict == "parity"
    assert {change.key for change in alignment.changes} == {setting.partition("=")[0] for setting in MISALIGNED}
    (tmp_path / "aligned.toml").write_text(alignment.text())
    aligned = load_recipe(tmp_path / "aligned.toml")
    assert aligned == alignment.recipe
    assert aligned.lora.sync == "dynamic"
    assert aligned.policy.latents in ("default", "fp16")
    assert {aligned.policy.cond, aligned.policy.timestep} <= {"none", "fp32"}


@pytest.mark.extended
def test_the_align_command(tmp_path):
    settings = [part for setting in MISALIGNED for part in ("--set", setting)]
    done = cli("align", "sd3-fp16", *settings, "--out", tmp_path / "aligned.toml", "--dumps", tmp_path / "dumps")
    assert done.returncode == 0, done.stderr
    assert "lora.sync: merge -> dynamic, for lora-merge" in done.stdout
    assert load_recipe(tmp_path / "aligned.toml").lora.sync == "dynamic"


def test_fp32_from_a_folder_of_any_name(bench, demo, standards, tmp_path):
    torch.manual_seed(0)
    family_named("sd3").replay.build(tmp_path / "my flux-4bit model", {})
    with bench("sd3-fp32", f"model={tmp_path / 'my flux-4bit model'}") as running:
        dumps = running.train()
    assert paritycheck.compare(*dumps, standard=standards / "sd3-fp32.json", portable=True).verdict == "parity"
    assert updates(dumps[1])[0]["train/log_prob_mean_abs_diff"] <= 1e-7
    assert paritycheck.compare(*dumps, standard=demo.standard).verdict == "mismatch"


@pytest.mark.extended
def test_another_seed_has_parity_and_fails_the_standard(demo, tmp_path):
    assert cli("dump", "--set", "seed=1", "--out", tmp_path).returncode == 0
    assert cli("compare", tmp_path).returncode == 0
    assert cli("compare", tmp_path, "--standard", demo.standard).returncode == 1


def test_a_crashed_trainer_is_quoted_and_its_dump_never_passes(fp16):
    with pytest.raises(paritycheck.InputError, match="The trainer failed: RuntimeError: the planted crash\nIts log"):
        fp16.train(*SMALL, "train.plugin=plants:crash")
    latest = max(fp16.folder.glob("trainer-*"), key=lambda path: int(path.name.partition("-")[2]))
    assert list(latest.glob("*.incomplete"))


@pytest.mark.extended
def test_bf16_from_a_hub_id(standards, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--some-model"
    torch.manual_seed(0)
    family_named("sd3").replay.build(repository / "snapshots" / ("0" * 40), {})
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    absent = cli("dump", "--set", "model=owner/absent", "--out", tmp_path / "dump")
    assert (absent.returncode, "the hub did not supply it" in absent.stderr) == (2, True)
    done = cli("dump", "sd3-bf16", "--set", "model=owner/some-model", "--out", tmp_path / "dump")
    assert done.returncode == 0, done.stderr
    assert cli("compare", tmp_path / "dump", "--standard", standards / "sd3-bf16.json", "--portable").returncode == 0
