"""Sana, for which paritycheck has no code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from paritycheck import compare
from paritycheck.families.registry import family_of

pytestmark = [pytest.mark.engine, pytest.mark.extended]
HERE = Path(__file__).parent


def test_sites_are_matched_and_faults_placed_with_no_family(tmp_path):
    environment = os.environ | {"MKL_CBWR": "COMPATIBLE", "PYTHONPATH": str(HERE.parent / "stack" / "loopback")}

    def dump(name, action, *changes):
        script = [sys.executable, HERE / "sana_stack.py", action, tmp_path, *changes]
        capture = [Path(sys.executable).with_name("paritycheck"), "dump", "--values", "all", "--out", name, "--"]
        subprocess.run([*capture, *script] if name else script, cwd=tmp_path, env=environment, check=True)
        return tmp_path / name

    assert family_of("SanaTransformer2DModel") is None
    dump("", "make")
    rollout = dump("rollout", "rollout")

    # The two libraries really differ: sglang leaves this norm's eps at its default.
    result = compare(rollout, dump("plain", "train"))
    assert [(f.cause, f.site, f.confidence) for f in result.findings] == [("kernel", "caption_norm", "confirmed")]
    assert (result.rows.paired, result.rows.unpaired_train) == (8, 0)
    assert result.tensors.compared > 300
    assert any("No family describes SanaTransformer2DModel" in note for note in result.notes)
    assert result.coverage.incomparable

    result = compare(rollout, dump("faulty", "train", "engine-eps", "fault"))
    assert ("weight-cast", "transformer_blocks.1.attn2.to_k") in [(f.cause, f.site) for f in result.findings]
    assert not any(finding.site == "caption_norm" for finding in result.findings)
