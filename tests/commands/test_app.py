import json
import re
import shutil
import subprocess
import sys

import pytest

import paritycheck.commands
from tests.support import cli

FLAGS = {
    "dump": "--set --out --side --values --tap --model --sites --ops --rows --budget",
    "env": "--format --out --side --values --tap --model --sites --ops --rows --budget",
    "compare": "--metrics --standard --portable --metric --config --clip-range "
    "--json --markdown --junit --html --accept --model",
    "record": "--standard --metrics --metric --config --allow-mismatch --accept --model",
    "align": "--out --set --dumps",
    "show": "--call --row --all",
}


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_keeps_its_flags(command):
    outcome = cli(command, "-h")
    assert outcome.code == 0
    assert set(FLAGS[command].split()) <= set(outcome.out.replace(",", " ").split())
    assert not re.search(r"<(list|str|path)\b", outcome.out)


@pytest.mark.parametrize("words", ["", "nothing", "compare --nothing", "compare x --clip-range wide", "record x"])
def test_a_mistake_in_the_arguments_is_exit_2(words):
    outcome = cli(*words.split())
    assert (outcome.code, "Usage: paritycheck" in outcome.text) == (2, True)


@pytest.mark.parametrize("error", [ZeroDivisionError, EOFError, BrokenPipeError, MemoryError])
def test_no_error_ends_with_the_code_of_a_mismatch(monkeypatch, capsys, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("paritycheck.api.compare.compare", fail)
    monkeypatch.setattr("sys.argv", ["paritycheck", "compare", "x"])
    with pytest.raises(SystemExit) as stop:
        paritycheck.commands.main()
    assert stop.value.code == 2
    assert "Traceback" not in capsys.readouterr().err


def test_help_and_the_pytest_plugin_import_nothing_heavy():
    script = "import sys, paritycheck.commands.app, paritycheck.commands.pytest_plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "torch", "jinja2", "msgspec", "rich"} & set(modules)


def test_env_gives_the_same_variables_flat_as_for_ray(tmp_path):
    nested = json.loads(cli("env", "--format=ray", "--out", tmp_path / "dump").out)
    shutil.rmtree(tmp_path / "dump")
    assert json.loads(cli("env", "--format=json", "--out", tmp_path / "dump").out) == nested["env_vars"]
