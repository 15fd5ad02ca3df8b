"""No dump, standard or report holds a value of the user's arguments, environment, configs or errors."""

import json
import shutil
import subprocess
import sys

import pytest

import paritycheck
from tests.hooks.support import PARITYCHECK, ROOT, environment, script
from tests.support import cli

SECRET = "hunter2"
ARGUMENTS = [SECRET, "--wandb-key", SECRET, f"--hf_token={SECRET}", f"-k{SECRET}", f"https://me:{SECRET}@127.0.0.1/x"]
PROGRAM = """
    import os, sys, torch, paritycheck
    from tests.hooks.support import Toy, toy_inputs

    class Own(Toy):
        def forward(self, hidden_states, timestep, gain, notes, extra):
            return super().forward(hidden_states, timestep, gain)

    class Unreadable(dict):
        def items(self):
            raise KeyError(secret)

    secret = os.environ["ANYTHING"]
    model, inputs = Own(), toy_inputs()
    model.config = {"act": "gelu-approximate", "source": secret, "nested": {"urls": [f"s3://me:{secret}@bucket"]}}
    for gain in (1.0, 1.5):
        model.embed.origin, model.embed.mirrors = f"{secret}{gain}", [secret]
        with paritycheck.label("train" if gain > 1 else "rollout"):
            model(*inputs, gain, notes=f"{secret}{gain}", extra={"header": secret, f"https://{secret}": 1})
    if "break" in sys.argv:
        model(*inputs, 1.0, notes="", extra=Unreadable())
    """


def holding(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def everything_said(dump, folder):
    """What every command prints of a dump. The files that they write are in `folder`."""
    reports = [f"--{kind}={folder}/report.{kind}" for kind in ("json", "markdown", "junit", "html")]
    outcomes = [cli("compare", dump, *reports), cli("show", dump, "--all"), cli("watch", "--once", dump)]
    outcomes.append(cli("record", dump, "--standard", folder / "standard.json", "--allow-mismatch"))
    assert (folder / "report.html").exists()
    return " ".join(outcome.text for outcome in outcomes) + repr(paritycheck.compare(dump))


@pytest.mark.parametrize("form", ["file", "text"])
def test_a_run_leaves_no_secret(tmp_path, form):
    path, out = script(tmp_path, PROGRAM, "train.py"), tmp_path / "out"
    words = {"file": [path], "text": ["-W", f"ignore:{SECRET}", "-uc", f"{path.read_text()}# {SECRET}", "break"]}[form]
    done = subprocess.run(
        [
            PARITYCHECK,
            "dump",
            "--out",
            out / "dump",
            "--model=Own",
            "--values=all",
            "--",
            sys.executable,
            *words,
            *ARGUMENTS,
        ],
        env=environment(ANYTHING=SECRET, TORCHELASTIC_RUN_ID=SECRET, MASTER_ADDR=SECRET, WORLD_SIZE=str(len(words))),
        capture_output=True,
        text=True,
    )
    said = done.stderr + everything_said(out / "dump", out)
    assert (done.returncode, SECRET in said, holding(out)) == (0, False, [])
    assert {"file": "train.py", "text": "KeyError"}[form] in said
    assert any(b"gelu-approximate" in layout.read_bytes() for layout in out.rglob("layout-*.json"))


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("broken", [False, True])
def test_reports_do_not_repeat_what_an_older_dump_stored(tmp_path, number, broken):
    dump = shutil.copytree(ROOT / f"tests/fixtures/format-{number}/dump", tmp_path / "dump")
    if number == 2:
        (dump / "command.json").write_text(json.dumps(["--", "ray", "job", "submit", "--", "python", *ARGUMENTS]))
    if number == 1 and not broken:
        (dump / "recipe.toml").write_text(f'[engine.args]\ntoken = "{SECRET}"\n')
    for folder in dump.glob("process-*"):
        facts = json.loads((folder / "process.json").read_text()) | {"command": ["python", "train.py", *ARGUMENTS]}
        (folder / "process.json").write_text(json.dumps(facts))
        note = (
            f"Digests were computed on the host, which is slow: Triton did not work on cuda:0 (KeyError('{SECRET}'))."
        )
        (folder / "notes.txt").write_text(note + "\n")
        if broken:
            (folder / "status.ok").unlink()
            (folder / "status.incomplete").write_text(f"a fault in the recorder: KeyError('{SECRET}') at call.py:9\n")
    if broken:
        (dump / "run-7.incomplete").write_text(f"ValueError: bad URL\nhttps://me:{SECRET}@127.0.0.1\n")
        (dump / "run-8.incomplete").write_text(f"process 8 could not be captured (ValueError: {SECRET})\n")
    said = everything_said(dump, tmp_path / "out")
    assert (SECRET in said, holding(tmp_path / "out"), "python train.py" in said) == (False, [], True)
    assert ("KeyError at call.py:9" in said) == broken


def test_the_advice_for_a_forgotten_separator_repeats_no_value():
    outcome = cli("dump", "python", "train.py", SECRET)
    assert (outcome.code, "python train.py" in outcome.err, SECRET in outcome.err) == (2, True, False)
