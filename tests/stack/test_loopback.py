"""Python goes on after an error in sitecustomize, so the tests' guard on torch's store could break unseen."""

import subprocess
import sys

from tests.hooks.support import environment


def test_the_guard_is_in_place_before_any_store_is_made():
    code = "import torch; print(torch.distributed.TCPStore.__init__.__name__)"
    done = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    assert (done.stdout.strip(), "sitecustomize" in done.stderr) == ("on_loopback", False)
