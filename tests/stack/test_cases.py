"""A user's stack, which never imports paritycheck: the real engine, and a two-rank FSDP2 trainer under torchrun."""

import pytest

import paritycheck
from tests.stack.rollout import free_port

pytestmark = pytest.mark.engine

OPTIONS = ["--values", "all", "--tap", "sde:sde_step_with_logprob"]
# The first finding's cause and site. None stands for a site that depends on the CPU, or that is the whole model.
CASES = {
    "TimestepCast": ("input-cast", "input.timestep"),
    "ExtraPadding": ("padding", "input.encoder_hidden_states"),
    "BufferCast": ("weight-cast", "pos_embed"),
    "OtherPrecision": ("compute-dtype", None),
    "AlphaLost": ("lora-scale", "transformer_blocks.0.attn.to_q"),
    "NormRoundsOnce": ("kernel", "transformer_blocks.1.attn.norm_k"),
    "JointBranches": ("batch-shape", None),
    "GuidanceScale": ("cfg", "step.model_output"),
    "PositiveInNegativeSlot": ("cfg", "input.encoder_hidden_states"),
    "merge": ("lora-merge", "transformer_blocks.0.attn.to_q"),
    "off": ("lora-missing", "transformer_blocks.0.attn.to_q"),
}
# Autocast makes the same cast in the first layer that takes the input.
HARMLESS = {"LatentsUncast": "input.hidden_states", "CondCast": "input.encoder_hidden_states"}


@pytest.fixture(scope="module")
def run(work, dump_python, tmp_path_factory):
    dumps = tmp_path_factory.mktemp("cases")
    dump_python(dumps / "rollout", OPTIONS, "rollout.py", work, "off", "dynamic", "merge")
    torchrun = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch = [*torchrun, f"--master-port={free_port()}", "train_cases.py", work, "clean", *CASES, *HARMLESS]
    printed = dump_python(dumps / "train", OPTIONS, *launch)
    return dumps, [line for line in printed.splitlines() if "step means" in line]


def test_the_clean_run_has_parity_and_its_own_check_still_passes(run):
    dumps, lines = run
    result = paritycheck.compare(dumps / "rollout", dumps / "train/clean")
    assert (result.verdict, result.findings) == ("parity", ())
    assert (result.rows.paired, result.rows.not_judged) == (16, 48)
    assert [line.split()[:2] for line in lines[:2]] == [["on-policy:", "8/8"], ["off-policy:", "0/8"]]


@pytest.mark.parametrize("case", CASES)
def test_a_fault_is_the_first_finding(run, case):
    dumps, lines = run
    cause, site = CASES[case]
    result = paritycheck.compare(dumps / "rollout", dumps / "train" / case)
    if case == "JointBranches" and "8/8" in lines[2 + list(CASES).index(case)] and result.verdict == "parity":
        pytest.skip("on this CPU the batch size changes no bit")
    assert result.verdict == "mismatch"
    assert result.findings[0].cause == cause
    assert site in (None, result.findings[0].site)


@pytest.mark.parametrize("case", HARMLESS)
def test_a_cast_that_changes_no_later_bit_is_only_noted(run, case):
    dumps, lines = run
    result = paritycheck.compare(dumps / "rollout", dumps / "train" / case)
    assert "8/8" in lines[2 + [*CASES, *HARMLESS].index(case)]
    assert result.verdict == "parity" and any(HARMLESS[case] in note for note in result.notes)
