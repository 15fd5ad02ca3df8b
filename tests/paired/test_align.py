"""How align chooses its next recipe. test_sd3.py runs the whole loop."""

from paritycheck.paired.align import next_recipe
from paritycheck.paired.recipe.load import changed, load_recipe
from paritycheck.result import Finding

START = load_recipe("sd3-fp16", ["policy.timestep=default", "train.cfg=joint"])


def finding(confidence, *settings):
    wanted = dict(setting.split("=") for setting in settings)
    return Finding(cause="input-cast", site="s", confidence=confidence, summary="", fix="", settings=wanted)


def test_confirmed_findings_go_first_and_the_first_keeps_a_key():
    findings = [
        finding("likely", "train.cfg=split"),
        finding("confirmed", "policy.timestep=fp32", "lora.sync=dynamic"),
        finding("confirmed", "policy.timestep=bf16", "autocast=false"),
    ]
    recipe, changes = next_recipe(START, findings, [START])
    assert recipe == changed(START, ["policy.timestep=fp32", "autocast=false"])
    assert list(map(str, changes)) == [
        "policy.timestep: default -> fp32, for input-cast at s (confirmed)",
        "autocast: true -> false, for input-cast at s (confirmed)",
    ]


def test_a_likely_finding_is_tried_when_no_confirmed_one_can_be():
    findings = [finding("confirmed", "dtype=fp64"), finding("likely", "train.cfg=split")]
    assert next_recipe(START, findings, [START])[0] == changed(START, ["train.cfg=split"])


def test_no_recipe_is_run_twice():
    earlier = changed(START, ["policy.timestep=fp32"])
    assert next_recipe(START, [finding("confirmed", "policy.timestep=fp32")], [earlier, START]) == (START, [])
