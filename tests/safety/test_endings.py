"""A trainer that did not get to its end is never a pass, however it was launched, and a healthy worker is no alarm."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from paritycheck import compare
from tests.hooks.support import PARITYCHECK, environment, script
from tests.safety.toy_run import CAPTURE
from tests.support import cli

PROGRAM = """
    import multiprocessing, os, pathlib, signal, sys, tempfile, time
    import torch, paritycheck
    from tests.hooks.support import Toy
    from tests.windows import long_run

    def end(how):
        if how == "raise":
            raise RuntimeError
        if how in ("exit", "leave"):
            sys.exit(3) if how == "exit" else os._exit(0)
        if how == "wait":
            print("waiting", flush=True)
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)

    def train(how, when):
        torch.manual_seed(0)
        model = Toy()
        if "ATTACH" in os.environ:
            paritycheck.attach(model, os.environ["ATTACH"], taps=["tests.windows.long_run:step"])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(3):
            path = long_run.sample(model)
            for index in range(2):
                long_run.score(model, path, index).mean().backward()
                if when == f"inside {epoch}":
                    end(how)
            optimizer.step()
            optimizer.zero_grad()
            if when == f"after {epoch}":
                end(how)

    if __name__ == "__main__":
        where, *arguments = sys.argv[1:]
        if where == "main":
            train(*arguments)
        elif where == "pool":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply_async(train, arguments).wait()
        elif where == "child":
            child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
            child.start()
            child.join()
        else:
            scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            # With no such file Ray asks the cloud's metadata service where it runs.
            pathlib.Path(scratch.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
            os.environ.update(HOME=scratch.name, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
            import ray
            local = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            quiet = {"_temp_dir": scratch.name, "_system_config": {"enable_metrics_collection": False}}
            ray.init(num_cpus=1, num_gpus=0, object_store_memory=100 << 20, **local, **quiet)
            ray.wait([ray.remote(max_retries=0)(train).remote(*arguments)])
            ray.shutdown()
    """


def start(folder, launch, how="none", when="never", where="main"):
    words = [sys.executable, str(script(folder, PROGRAM)), where, how, when]
    out, extra = folder / "dump", {}
    if launch == "attach":
        extra = {"ATTACH": str(out)}
    elif launch == "env":
        exports = cli("env", "--out", out, *CAPTURE).out
        path = f"PYTHONPATH=$PYTHONPATH:{environment()['PYTHONPATH']}"
        words = ["bash", "-c", f"{exports}\n{path} exec {shlex.join(words)}"]
    else:
        words = [
            PARITYCHECK,
            "dump",
            "--out",
            out,
            *CAPTURE,
            "--",
            "bash",
            "-c",
            f"{shlex.join(words)} | tee /dev/null",
        ]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    # A test that runs in the background inherits SIGINT as ignored.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(words, env=environment(**extra), **options), out


def run(*arguments, **options):
    process, out = start(*arguments, **options)
    process.communicate(timeout=300)
    return out


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"), "tee")


@pytest.fixture
def standard(whole, tmp_path):
    assert cli("record", whole, "--standard", tmp_path / "standard.json").code == 0
    return tmp_path / "standard.json"


def keeps_the_standard(out, standard):
    before = standard.read_bytes()
    return cli("record", out, "--standard", standard).code == 2 and standard.read_bytes() == before


def rare(*case):
    return pytest.param(*case, marks=pytest.mark.extended)


@pytest.mark.parametrize(
    ("launch", "how", "when", "where"),
    [
        ("env", "kill", "inside 0", "main"),
        ("attach", "raise", "inside 0", "main"),
        ("tee", "raise", "after 1", "main"),
        ("attach", "raise", "inside 1", "pool"),
        rare("env", "raise", "inside 0", "main"),
        rare("env", "exit", "after 0", "main"),
        rare("attach", "kill", "after 0", "main"),
        rare("tee", "kill", "inside 0", "main"),
        rare("tee", "kill", "inside 1", "child"),
        rare("tee", "raise", "after 1", "child"),
        rare("tee", "raise", "inside 0", "ray"),
    ],
)
def test_a_trainer_that_crashed(tmp_path, standard, launch, how, when, where):
    out = run(tmp_path, launch, how, when, where)
    result = compare(out)
    assert (result.verdict, result.rows.paired > 0) == ("inconclusive", True)
    assert "the rest of its run is missing" in " ".join(result.doubts)
    assert keeps_the_standard(out, standard)


@pytest.mark.parametrize(
    ("launch", "how", "when", "where"),
    [
        ("env", "leave", "after 2", "main"),
        ("attach", "none", "never", "pool"),
        rare("tee", "none", "never", "child"),
        rare("tee", "kill", "after 2", "child"),
        rare("tee", "none", "never", "ray"),
    ],
)
def test_a_healthy_trainer_that_runs_no_exit_handler(tmp_path, standard, launch, how, when, where):
    out = run(tmp_path, launch, how, when, where)
    assert compare(out, strict=True).verdict == "parity"
    assert cli("record", out, "--standard", standard).code == 0


@pytest.mark.parametrize(
    ("launch", "when", "verdict"),
    [("attach", "after 0", "parity"), rare("tee", "inside 1", "parity"), rare("env", "inside 0", "inconclusive")],
)
def test_a_trainer_that_is_still_going_and_then_gets_ctrl_c(tmp_path, standard, launch, when, verdict):
    process, out = start(tmp_path, launch, "wait", when)
    try:
        assert process.stdout.readline() == "waiting\n"
        going, kept = compare(out), keeps_the_standard(out, standard)
    finally:
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=60)
    assert (going.verdict, kept) == ("inconclusive", True) and "still running" in going.doubts[0]
    assert compare(out).verdict == verdict
    assert keeps_the_standard(out, standard)


@pytest.mark.parametrize("option", ["--stop-after=2", rare("--budget=100KB")])
def test_a_capture_that_ends_on_purpose_passes_and_can_be_recorded_twice(tmp_path, option):
    loop = f"{sys.executable} -m tests.safety.toy_run --epochs 60 | tee /dev/null"
    words = [PARITYCHECK, "dump", "--out", tmp_path / "dump", *CAPTURE, option, "--", "bash", "-c", loop]
    assert subprocess.run(words, env=environment()).returncode == 0
    assert compare(tmp_path / "dump").verdict == "parity"
    for _ in range(2):
        assert cli("record", tmp_path / "dump", "--standard", tmp_path / "standard.json").code == 0


@pytest.mark.parametrize("pattern", ["loss-*", "ending-*", "weights-*", "count"])
def test_a_dump_that_was_copied_without_some_files(whole, tmp_path, pattern):
    assert compare(whole).verdict == "parity" and any(whole.rglob(pattern))
    copy = shutil.copytree(whole, tmp_path / "copy", ignore=shutil.ignore_patterns(pattern))
    assert cli("compare", copy).code == 2


def test_no_file_that_a_process_wrote_can_be_lost_unnoticed(whole, tmp_path):
    (folder,) = [path.parent.name for path in whole.glob("*/00000000.safetensors")]
    for path in {path.name[:4]: path for path in sorted((whole / folder).iterdir())}.values():
        copy = shutil.copytree(whole, tmp_path / path.name)
        (copy / folder / path.name).unlink()
        assert cli("compare", copy).code == 2, path.name
