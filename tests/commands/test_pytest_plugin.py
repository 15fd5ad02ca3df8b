import os
import subprocess
import sys

from tests.standards.runs import write_run
from tests.support import write

USERS_TESTS = """
def test_standard(assert_parity):
    assert assert_parity("run", standard="standard.json").rows.paired == 6

def test_parity(assert_parity):
    assert_parity("faulty")
"""


def test_the_fixture_asserts_and_only_the_flag_records(tmp_path):
    def pytest(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "paritycheck", *options]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    write(tmp_path / "test_user.py", USERS_TESTS)
    write_run(tmp_path / "run")
    write_run(tmp_path / "faulty", fault=("blocks.1", 0))
    out = pytest()
    assert all(
        text in out
        for text in ("2 failed", "no such standard", "--paritycheck-record", "MISMATCH  6 of 36 tensors differ")
    )
    assert not (tmp_path / "standard.json").exists()
    out = pytest("--paritycheck-record")
    assert all(text in out for text in ("1 failed, 1 passed", "recorded standard.json"))
    write(tmp_path / "run" / "metrics.jsonl", '{"step_key": "train/step", "train/step": 1, "train/loss": 9}')
    assert "train/loss at step 1: 9" in pytest("-k", "standard")
    assert "1 passed" in pytest("-k", "standard", "--paritycheck-portable")
