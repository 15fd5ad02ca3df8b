"""An update explains a row's outputs, and never what the row was given."""

import pytest

from paritycheck import compare
from tests.labs.forks import dump_loop

SMALL = {"updates": 2, "T": 3, "layers": 1}


@pytest.mark.parametrize(
    ("fault", "cause", "site"),
    [
        ("t_round", "input-cast", "input.timestep"),
        ("x_round", "input-cast", "input.hidden_states"),
        ("cond_wrong", "input-cast", "input.encoder_hidden_states"),
        ("noise_level", "schedule", "step.std"),
        ("next_roll", "input-value", "step.prev_sample"),
        ("no_cfg", "cfg", None),
    ],
)
def test_a_fault_in_the_off_policy_rows_alone_is_a_mismatch(tmp_path, fault, cause, site):
    dumps, _ = dump_loop(tmp_path, fault=fault, when="b>0", **SMALL)
    result = compare(*dumps)
    assert (result.verdict, result.rows.paired) == ("mismatch", 12)
    assert result.findings[0].cause == cause and site in (None, result.findings[0].site)
    assert not any(finding.cause.startswith(("weight", "lora")) for finding in result.findings)
    assert compare(*dumps, accept="rounding").verdict == "mismatch"


@pytest.mark.parametrize("options", [{}, {"split": True, "shuffle": True, "same_noise": True, "cfg": "split"}])
def test_healthy_off_policy_rows_pass(tmp_path, options):
    dumps, _ = dump_loop(tmp_path, **SMALL, **options)
    result = compare(*dumps)
    assert (result.verdict, result.rows.paired, result.rows.off_policy) == ("parity", 12, 12)


def test_a_window_that_holds_only_off_policy_rows_is_judged(tmp_path):
    dumps, _ = dump_loop(tmp_path, split=True, capture={"every": 1}, fault="t_round", when="b>0", **SMALL)
    assert [window.outcome for window in compare(*dumps).windows] == ["parity", "mismatch"]
