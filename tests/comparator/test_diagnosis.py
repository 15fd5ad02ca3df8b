"""Which rows are examined, and which are only a symptom."""

import numpy as np

from paritycheck import compare
from tests.comparator.synthetic import Recorder, normal


def test_two_runs_that_part_at_a_step_without_values_still_get_their_finding(tmp_path):
    for name, dtype in (("a", np.float32), ("b", np.float16)):
        recorder = Recorder(tmp_path / name, "rollout")
        for step in range(3):
            latent = normal(step, 1, 512).astype(dtype)
            tensors = {"input.hidden_states": latent, "output": latent.astype(np.float32) + 1}
            recorder.call(step, tensors, keep=step > 0, step=step)
    (finding,) = compare(tmp_path / "a", tmp_path / "b").findings
    assert (finding.cause, finding.site, finding.confidence) == ("input-cast", "input.hidden_states", "confirmed")
