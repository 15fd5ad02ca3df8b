"""`dump -- COMMAND`, `env` and `show`, from the command line."""

import json
import signal
import subprocess
import sys

import pytest

from paritycheck import attach, compare
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.boot.launch import environment as capture_environment
from paritycheck.hooks.boot.settings import Settings
from tests.hooks.support import PARITYCHECK, Toy, cli, environment, events, script, toy_inputs


def test_spawned_and_forked_children_are_captured_with_a_tap_in_the_script(tmp_path):
    path = script(
        tmp_path,
        """
        import multiprocessing, os
        from tests.hooks.support import Toy, toy_inputs

        def step(sample, model_output):
            return model_output.sum((1, 2))

        def work(model):
            inputs = toy_inputs()
            step(inputs[0], model(*inputs))

        if __name__ == "__main__":
            model = Toy()
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=work, args=(model,))
                child.start()
                child.join()
            work(model)
        """,
    )
    options = [
        "--model",
        "tests.hooks.support:Toy",
        "--side=rollout",
        "--tap=script:step",
        "--tap=no:such",
        "--ops=nil",
    ]
    done = cli("dump", *options, "--", sys.executable, path, cwd=tmp_path)
    assert done.returncode == 0 and "Captured 3 calls and 3 steps from 3 processes" in done.stderr
    assert "--tap no:such recorded nothing" in done.stderr and "--ops nil matched no module" in done.stderr
    (out,) = (tmp_path / "dumps").iterdir()
    assert {call.record.side for call in events(out)} == {"rollout"}


def test_a_stack_that_samples_in_its_own_process_with_an_ema_and_a_second_dit(tmp_path):
    package = tmp_path / "flow_grpo/diffusers_patch"
    package.mkdir(parents=True)
    step = """
        import torch

        def sde_step_with_logprob(self, model_output, timestep, sample, noise_level=0.7, prev_sample=None):
            mean = sample - 0.25 * model_output
            prev_sample = mean + torch.randn_like(mean) if prev_sample is None else prev_sample
            return prev_sample, -(prev_sample - mean).square().mean((1, 2, 3)), mean, torch.ones(len(mean), 1, 1, 1)
        """
    script(package, step, "sd3_sde_with_logprob.py")
    path = script(
        tmp_path,
        """
        from flow_grpo.diffusers_patch.sd3_sde_with_logprob import sde_step_with_logprob as step
        import copy, torch
        from tests.hooks.support import sd3, sd3_inputs

        model, other = sd3().bfloat16(), sd3(lora=False).bfloat16()
        ema = copy.deepcopy(model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=100)
        for seed in range(2):
            inputs = {name: tensor.bfloat16() for name, tensor in sd3_inputs(seed=seed).items()}
            where = inputs["timestep"], inputs["hidden_states"].float()
            with torch.no_grad():
                following = step(None, model(**inputs).sample, *where)[0].bfloat16().float()
            step(None, model(**inputs).sample, *where, prev_sample=following)[1].sum().backward()
            with torch.no_grad():
                ema(**inputs), other(**inputs)
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    done = cli("dump", "--out", tmp_path / "dump", "--", sys.executable, path)
    assert done.returncode == 0 and "Captured 8 calls and 4 steps" in done.stderr, done.stderr
    calls = events(tmp_path / "dump")
    assert [call.record.held for call in calls[:4]] == [True, True, False, False]
    assert len({call.record.instance for call in calls}) == 3
    result = compare(tmp_path / "dump")
    assert (result.verdict, result.rows.paired) == ("parity", 4)


def test_nothing_captured_lists_the_processes_and_their_classes(tmp_path):
    code = "from tests.hooks.support import *; Toy().embed(toy_inputs()[0])"
    done = cli("dump", "--out", tmp_path / "dump", "--", sys.executable, "-c", code)
    assert done.returncode == 2
    assert all(text in done.stderr for text in ("nothing was captured", "pid ", "tests.hooks.support.Toy", "--model"))


def test_a_process_without_torch_loads_next_to_nothing_and_keeps_its_sitecustomize(tmp_path):
    script(tmp_path, "MARK = 'theirs'", "sitecustomize.py")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, *sys.modules)"
    variables = environment(PYTHONPATH=str(tmp_path))
    plain = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True).stdout.split()
    done = cli("dump", "--out", tmp_path / "dump", "--", sys.executable, "-c", code, PYTHONPATH=str(tmp_path))
    assert done.stdout.startswith("theirs ")
    added = {name for name in set(done.stdout.split()) - set(plain) if not name.startswith("importlib")}
    assert added <= {
        "paritycheck",
        "paritycheck.hooks",
        "paritycheck.hooks.boot",
        *(f"paritycheck.hooks.boot.{name}" for name in ("imports", "variable")),
        "paritycheck.hooks.frameworks",
        "paritycheck.hooks.frameworks.table",
        "paritycheck.hooks.startup",
        "warnings",
    }
    assert done.returncode == 2 and "No Python process that the command started imported torch" in done.stderr


@pytest.mark.parametrize(("shell", "code"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_a_failed_command_gives_its_own_code(tmp_path, shell, code):
    assert cli("dump", "--out", tmp_path / "dump", "--", "sh", "-c", shell).returncode == code


def test_a_signal_reaches_the_command(tmp_path):
    command = [
        PARITYCHECK,
        "dump",
        "--out",
        tmp_path / "dump",
        "--",
        "sh",
        "-c",
        "sleep 0.5; echo ready; exec sleep 60",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        running.stdout.readline()
        running.terminate()
        assert running.wait(30) == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--"], "no command follows"),
        (["--", "no-such-program"], "no such program"),
        (["python", "train.py"], "paritycheck dump -- python train.py"),
        (["sd3-fp16", "--", "true"], "not both"),
        (["--tap", "step", "--", "true"], "MODULE:FUNCTION"),
        (["--rows", "nan", "--", "true"], "not a share"),
        (["--budget", "lots", "--", "true"], "not a size"),
        (["--out", ".", "--", "true"], "never written over"),
        (["--out", "kept/below", "--", "true"], "cannot make a dump here"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, arguments, message):
    (tmp_path / "kept").touch()
    done = cli("dump", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_env_captures_a_process_started_elsewhere(tmp_path):
    exports = cli("env", "--out", tmp_path / "it's a dump", "--model=Toy", "--budget=1.5MB").stdout
    runtime_env = json.loads(exports.splitlines()[-1].removeprefix("# "))
    assert json.loads(runtime_env["env_vars"]["PARITYCHECK_CAPTURE"])["budget"] == 1_500_000
    run = f"{exports}\n{sys.executable} -c 'from tests.hooks.support import *; Toy()(*toy_inputs())'"
    subprocess.run(["sh", "-c", run], check=True, cwd=tmp_path)
    assert len(events(tmp_path / "it's a dump")) == 1


def test_a_process_that_cannot_start_its_capture_runs_and_marks_the_dump(tmp_path):
    variables = capture_environment(Settings(str(tmp_path)))
    variables["PARITYCHECK_CAPTURE"] = variables["PARITYCHECK_CAPTURE"].replace('"rows"', '"from_a_later_release"')
    done = subprocess.run([sys.executable, "-c", "import torch"], env=environment(**variables), capture_output=True)
    assert done.returncode == 0 and b"runs without capture" in done.stderr
    assert open_dump(tmp_path).gaps


def test_show_lists_a_dump_and_prints_a_tensor(out):
    model, (latent, timestep) = Toy(), toy_inputs()
    attach(model, out, values="all")
    model(latent, timestep)
    overview = cli("show", out, "--all").stdout
    assert all(text in overview for text in ("1 call", "blocks.1.proj(input)", "[1, 24, 16]", "embed.weight", "1.5 kB"))
    printed = cli("show", out, "input.timestep", "--row=1").stdout
    assert "fp32 [1]" in printed and str(timestep.numpy()[1]) in printed
    assert "fp32 [16, 16]" in cli("show", out, "embed.weight").stdout
    assert cli("show", out / "missing").returncode == 2
