"""paritycheck as users install it: from a wheel, and on the oldest Python and torch."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

SCRIPT = Path(__file__).with_name("tiny_run.py")


def run(folder, *command, code=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def capture_and_compare(programs, folder):
    tool, python = programs / "paritycheck", programs / "python"
    for out, side, gain in (("rollout", "rollout", "1"), ("train", "train", "1"), ("faulty", "train", "1.5")):
        run(folder, tool, "dump", "--out", out, "--side", side, "--", python, SCRIPT, side, gain)
    (folder / "config.toml").write_text("[tolerances.loss]\nrtol = 0.1\n")
    run(folder, tool, "record", "rollout", "train", "--standard", "s.json", "--config", "config.toml")
    assert run(folder, tool, "compare", "rollout", "train", "--standard", "s.json").startswith("PARITY")
    report = json.loads(run(folder, tool, "compare", "rollout", "faulty", "--json", "-", "--html", "r.html", code=1))
    assert (report["rows"]["paired"], report["findings"][0]["site"]) == (4, "transformer_blocks.1.ff")
    assert "transformer_blocks.1.ff" in (folder / "r.html").read_text()
    assert "transformer_blocks.0" in run(folder, tool, "show", "train", "--all")


@pytest.mark.extended
def test_a_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(tmp_path, *pip, "wheel", "--no-deps", "--no-build-isolation", ROOT)
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(tmp_path, *pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    # A folder that a .pth file names lends its libraries, and its own .pth files are not read.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    libraries = [path for path in (*site.getsitepackages(), *sys.path) if path.endswith("site-packages")]
    (packages / "libraries.pth").write_text("\n".join(libraries))
    script = (
        "import paritycheck, importlib.metadata as m; print(paritycheck.__file__); "
        "[entry.load() for entry in m.distribution('paritycheck').entry_points]"
    )
    assert run(tmp_path, python, "-c", script).startswith(str(packages))
    capture_and_compare(python.parent, tmp_path)

    # Each of the two ways into a process works alone: the .pth file, and sitecustomize on PYTHONPATH.
    for way in ("pth", "sitecustomize"):
        printed = run(tmp_path, python.with_name("paritycheck"), "env", "--out", way, "--format", "ray")
        variables = json.loads(printed)["env_vars"]
        if way == "pth":
            del variables["PYTHONPATH"]
        else:
            (packages / "paritycheck.pth").unlink()
        run(tmp_path, python, SCRIPT, "rollout", **variables)
        assert run(tmp_path, python.with_name("paritycheck"), "compare", way, "train").startswith("PARITY")


@pytest.mark.versions
def test_python_3_10_and_torch_2_6_capture_and_compare(tmp_path):
    programs = Path(sys.prefix, "oldest", "bin")
    assert programs.is_dir(), "run `make test-versions`"
    script = "import sys, torch; print(*sys.version_info[:2], torch.__version__)"
    assert run(tmp_path, programs / "python", "-c", script).startswith("3 10 2.6.")
    run(tmp_path, programs / "python", "-m", "compileall", "-q", ROOT / "paritycheck")
    run(tmp_path, programs / "python", "-c", "from paritycheck.paired.loopback import *; loopback_store()")
    capture_and_compare(programs, tmp_path)
