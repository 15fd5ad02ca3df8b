"""The tutorial's commands run as they are written, and print what it shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def test_the_tutorial(tmp_path):
    text = (ROOT / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL)
    assert len(blocks) == text.count("```sh")
    shutil.copy(ROOT / "examples" / "train.py", tmp_path)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    codes = []
    for commands, shown in blocks:
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        # A long path may be wrapped anywhere.
        pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("..."))
        assert re.search(pattern, "".join(done.stdout.split())), done.stdout + done.stderr
        codes.append(done.returncode)
    assert codes == [1, 0, 0, 0]
