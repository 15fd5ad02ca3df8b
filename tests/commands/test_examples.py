import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.standards.runs import write_run
from tests.support import ROOT

WORKFLOWS = ROOT / "examples" / "workflows"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflows_pass_actionlint():
    assert subprocess.run(["actionlint", *WORKFLOWS.iterdir()]).returncode == 0


def test_the_workflows_record_and_compare(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": "summary"}
    for name in ("first", "second", "dump"):
        write_run(tmp_path / name)
    for job in ("record", "compare"):
        steps = yaml.safe_load((WORKFLOWS / f"{job}.yml").read_text())["jobs"][job]["steps"]
        (script,) = (step["run"] for step in steps if step.get("name") == job.title())
        subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "summary").read_text().startswith("## PARITY")
    assert {path.name for path in (tmp_path / "reports").iterdir()} == {"parity.xml", "parity.html"}
