"""What stays exact behind rounding, and what an accepted cause may not hide."""

import pytest
import torch

from paritycheck import compare
from tests.replay.kernels import USUAL, gain, patch
from tests.replay.lab import Lab, plain_cfg

BLOCK = "transformer_blocks.0"
GUIDED = "step.model_output"


def standing(result):
    return [(finding.cause, finding.site) for finding in result.findings if not finding.accepted]


def rescaled(positive, negative, scale=4.5):
    """Qwen-Image's rule, which no formula here knows."""
    guided = plain_cfg(positive, negative, scale)
    return guided * (positive.norm(dim=(-1, -2), keepdim=True) / guided.norm(dim=(-1, -2), keepdim=True))


def round_timestep(step, inputs):
    inputs["timestep"] = inputs["timestep"].bfloat16().float()


STEP_FAULTS = {
    "scale": ({"guide": lambda pos, neg: plain_cfg(pos, neg, 4.55)}, ("cfg", GUIDED)),
    "formula": ({"guide": lambda pos, neg: 4.5 * pos - 3.5 * neg}, ("cfg", GUIDED)),
    "dtype": ({"guide": lambda pos, neg: plain_cfg(pos.float(), neg.float())}, ("cfg", GUIDED)),
    "rescale": ({"guide": rescaled}, ("cfg", GUIDED)),
    "noise level": ({"noise_level": 0.701}, ("schedule", "step.std")),
    "mean": ({"drift": 1.0001}, ("schedule", "step.mean")),
    "input": ({"before": round_timestep}, ("input-cast", "input.timestep")),
}


@pytest.mark.parametrize("name", STEP_FAULTS)
def test_inputs_and_the_step_are_judged_exactly(tmp_path, name):
    changes, finding = STEP_FAULTS[name]
    lab = Lab(*USUAL, blocks=1)
    vars(lab.train).update(changes)
    result = lab.judge(tmp_path)
    assert (result.verdict, standing(result)[0]) == ("mismatch", finding)


@pytest.mark.parametrize(
    ("guide", "verdict"),
    [
        (rescaled, "equivalent"),
        (lambda pos, neg: rescaled(pos, neg, 4.0), "mismatch"),
        (lambda pos, neg: rescaled(pos, neg) * 1.01, "mismatch"),
    ],
    ids=["same", "scale", "gain"],
)
def test_a_cfg_rule_with_no_known_formula_is_fitted(tmp_path, guide, verdict):
    lab = Lab(*USUAL, blocks=1)
    lab.rollout.guide, lab.train.guide = rescaled, guide
    assert lab.judge(tmp_path).verdict == verdict


def test_a_cfg_rule_that_cannot_be_checked_is_inconclusive(tmp_path):
    lab = Lab(*USUAL, blocks=1)
    lab.rollout.guide = lab.train.guide = lambda pos, neg: plain_cfg(pos, neg).sin()
    result = lab.judge(tmp_path)
    assert (result.verdict, "its formula could not be checked" in result.doubts[0]) == ("inconclusive", True)


def merged(*kernels):
    lab = Lab(*kernels, blocks=1)
    for module in lab.rollout.dit.modules():
        if hasattr(module, "lora_A"):
            module.merge()
    return lab


def test_an_accepted_cause_passes_and_is_still_shown(tmp_path):
    dump = merged().run(tmp_path)
    result = compare(dump, accept="lora-merge")
    assert (result.verdict, [(f.cause, f.accepted) for f in result.findings]) == ("equivalent", [("lora-merge", True)])
    assert standing(compare(dump, accept="rounding")) == [("lora-merge", f"{BLOCK}.attn.to_q")]


def test_an_accepted_cause_does_not_accept_rounding_beside_it(tmp_path):
    dump = merged("split bias").run(tmp_path)
    assert compare(dump, accept="lora-merge").verdict == "mismatch"
    assert compare(dump, accept=["lora-merge", "rounding"]).verdict == "equivalent"


def stale_adapter(dit):
    layer = dit.transformer_blocks[0].attn.to_k
    layer.base_layer.weight.data -= 0.1 * layer.get_delta_weight("default")


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (gain(f"{BLOCK}.attn.to_k"), ("unknown", f"{BLOCK}.attn.to_k")),
        (gain(f"{BLOCK}.ff"), ("unknown", f"{BLOCK}.ff")),
        (stale_adapter, ("weight-value", f"{BLOCK}.attn.to_k")),
        (
            lambda dit: dit.transformer_blocks[0].attn.to_k.bias.data[0].add_(0.01),
            ("weight-value", f"{BLOCK}.attn.to_k"),
        ),
    ],
    ids=["same layer", "later", "stale", "bias"],
)
def test_a_merge_hides_nothing(tmp_path, fault, finding):
    lab = merged()
    fault(lab.rollout.dit)
    result = lab.judge(tmp_path, accept="lora-merge")
    assert (result.verdict, standing(result)) == ("mismatch", [finding])


@pytest.mark.parametrize("also_wrong", [False, True])
def test_an_accepted_cast_does_not_hide_another_value_in_a_later_row(tmp_path, also_wrong):
    def before(step, inputs):
        round_timestep(step, inputs)
        inputs["timestep"] += 30 * (also_wrong and step == 1)

    lab = Lab(blocks=1)
    lab.train.before = before
    assert lab.judge(tmp_path, accept="input-cast", steps=2).verdict == ("mismatch" if also_wrong else "equivalent")


def test_batch_shape_can_be_accepted_and_hides_nothing(tmp_path):
    def lab():
        made = Lab("split bias", blocks=1)
        made.rollout.joint = False
        return made

    assert lab().judge(tmp_path / "clean", accept="batch-shape").verdict == "equivalent"
    gain(f"{BLOCK}.ff")((faulty := lab()).rollout.dit)
    assert standing(faulty.judge(tmp_path / "faulty", accept="batch-shape")) == [("unknown", f"{BLOCK}.ff")]


def test_a_fault_in_one_step_alone_is_found(tmp_path):
    lab = Lab(*USUAL, blocks=1)
    lab.rollout.before = lambda step, inputs: step == 2 and gain(f"{BLOCK}.ff")(lab.rollout.dit)
    assert standing(lab.judge(tmp_path, steps=3)) == [("unknown", f"{BLOCK}.ff")]


def test_equal_runs_have_parity_and_need_no_replay(tmp_path):
    result = Lab(blocks=1, dtype=torch.float16).judge(tmp_path, values="boundary")
    assert (result.verdict, result.acceptance.kinds, result.acceptance.rows_replayed) == ("parity", ("rounding",), 0)


@pytest.mark.parametrize("faulty", [False, True])
def test_an_accepted_cache_hides_nothing_in_the_steps_that_it_leaves_alone(tmp_path, faulty):
    def cached(block, hidden_states, encoder_hidden_states, temb, joint_attention_kwargs=None):
        if "change" in vars(block):
            return None, hidden_states + block.change
        text, image = type(block).forward(block, hidden_states, encoder_hidden_states, temb)
        block.change = image - hidden_states
        return text, image * (1.02 if faulty else 1)

    lab = Lab()
    patch(lab.rollout.dit.transformer_blocks[1], cached)
    result = lab.judge(tmp_path, accept="skipped", steps=2)
    expected = ("mismatch", [("unknown", "transformer_blocks.1")]) if faulty else ("equivalent", [])
    assert (result.verdict, standing(result)) == expected
