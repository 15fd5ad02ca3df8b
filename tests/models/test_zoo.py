"""Models that have no family file, with no flag: healthy runs have parity, and each fault is found at its site."""

import pytest

from paritycheck import compare
from paritycheck.dump.reader import open_dump
from tests.labs.forks import captured, zoo

TEXT, extended = "encoder_hidden_states", pytest.mark.extended
# The arguments that take each model's timestep and its prompt.
ARGUMENTS = {
    "z_image": ("t", "cap_feats"),
    **dict.fromkeys(("flux2", "kontext", "wan_i2v", "cogvideox", "pixart", "sdxl", "sd"), ("timestep", TEXT)),
    **dict.fromkeys(("upward", "tokens_first", "reference_first", "ported"), ("t", "text")),
    "nameless": ("w", "a"),
    "two_streams": ("video.timesteps", "video.context"),
    "packed": ("sigma", "text"),
}
HABITS = ("guided", "reversed", "one-noise")


def judged(out, name, *options, **capture):
    truth = captured(out, zoo, name, *options, capture=capture)
    return compare(out), truth


def first(result):
    assert result.verdict == "mismatch", result.doubts
    return result.findings[0].cause, result.findings[0].site


def models(*usual):
    return [name if name in usual else pytest.param(name, marks=extended) for name in ARGUMENTS]


@pytest.mark.parametrize("name", [*ARGUMENTS, "preconditioned"])
@pytest.mark.parametrize("habits", [HABITS, *(pytest.param((one,), marks=extended) for one in ("clean", *HABITS))])
def test_a_healthy_run_has_parity(tmp_path, name, habits):
    result, (gap, _) = judged(tmp_path, name, *habits)
    assert (result.verdict, gap, result.warnings) == ("parity", 0, ())
    assert result.rows.paired == (12 if "guided" in habits else 6) and result.loss.ratio.judged == 6
    places = {event.record.place for event in open_dump(tmp_path).folders[0].events if event.record.kind == "call"}
    assert all("tests/labs/" in place for place in places), places


@pytest.mark.parametrize("name", models("z_image", "flux2", "sd", "upward", "nameless", "ported"))
def test_a_timestep_that_was_rounded_before_it_was_scaled(tmp_path, name):
    result, _ = judged(tmp_path, name, "timestep")
    assert first(result) == ("input-cast", f"input.{ARGUMENTS[name][0]}")
    assert result.findings[0].confidence == "confirmed" and "bf16" in result.findings[0].summary


@pytest.mark.parametrize("name", models("z_image", "packed"))
def test_another_samples_prompt(tmp_path, name):
    assert first(judged(tmp_path, name, "prompt")[0]) == ("input-value", f"input.{ARGUMENTS[name][1]}")


@pytest.mark.parametrize("name", models("z_image", "sdxl", "ported"))
def test_another_weight(tmp_path, name):
    result, (_, layer) = judged(tmp_path, name, "layer", "reversed")
    assert first(result) == ("weight-value", layer)


def test_prompts_of_several_lengths_in_a_list(tmp_path):
    assert judged(tmp_path, "z_image", "ragged", "reversed")[0].verdict == "parity"


@pytest.mark.parametrize("name", ["kontext", "pixart", "sd"], ids=["flow", "ddim", "ancestral"])
def test_the_trainers_step_is_found_with_no_tap(tmp_path, name):
    result, _ = judged(tmp_path / "scale", name, "scale", "guided")
    assert first(result) == ("cfg", "step.model_output") and "scale is 4." in result.findings[0].summary
    result, _ = judged(tmp_path / "eta", name, "eta")
    assert first(result) == ("schedule", "step.std") and "is 0.8" in result.findings[0].summary


@pytest.mark.parametrize("name", ["z_image", "pixart", "reference_first"])
def test_a_tapped_step_that_takes_a_part_of_the_output_or_its_negative(tmp_path, name):
    taps = ("tests.labs.zoo:sde_step",)
    assert judged(tmp_path / "clean", name, "guided", taps=taps)[0].verdict == "parity"
    assert first(judged(tmp_path / "scale", name, "guided", "scale", taps=taps)[0]) == ("cfg", "step.model_output")


@pytest.mark.parametrize(
    ("name", "fault", "site", "words"),
    [
        ("kontext", "no-source", "hidden_states", "the trainer's input lacks the 16 that the rollout's has after"),
        ("reference_first", "source", "x", "32 tokens are equal, and those before them differ"),
        ("wan_i2v", "source", "hidden_states", "4 channels or frames are equal"),
    ],
)
def test_an_editing_models_source(tmp_path, name, fault, site, words):
    result, _ = judged(tmp_path, name, fault)
    assert first(result) == ("input-value", f"input.{site}") and words in result.findings[0].summary


def test_a_role_that_cannot_be_told_is_asked_for_and_one_flag_settles_it(tmp_path):
    result, _ = judged(tmp_path / "open", "two_clocks")
    assert result.verdict == "inconclusive" and "which of u, w is the model's timestep" in result.doubts[0]
    assert judged(tmp_path / "told", "two_clocks", roles=("w=timestep",))[0].verdict == "parity"


def test_two_implementations_that_only_sample_are_compared_in_either_order(tmp_path):
    for name, options in {"port": (), "own": ("own-class",), "faulty": ("own-class", "layer")}.items():
        captured(tmp_path / name, zoo, "ported", "sample", *options)
    for way in (1, -1):
        assert compare(*(tmp_path / "port", tmp_path / "own")[::way]).verdict == "parity"
        assert first(compare(*(tmp_path / "port", tmp_path / "faulty")[::way])) == ("weight-value", "blocks.1.to_v")


@pytest.mark.parametrize("name", ["upward", "z_image"])
def test_a_sampler_that_takes_each_step_one_sample_at_a_time(tmp_path, name):
    result, _ = judged(tmp_path, name, "one-by-one", "guided")
    assert (result.verdict, result.rows.paired) == ("parity", 12)


MORE = ("aura_flow", "lumina2", "mochi", "hunyuan_video", "cogview4", "ltx_video", "chroma", "latte", "stable_audio")
MORE += ("class_conditional", "cascade", "unconditional")


@pytest.mark.parametrize("name", ["cosmos", "stable_video", *(pytest.param(name, marks=extended) for name in MORE)])
def test_more_of_diffusers_models(tmp_path, name):
    name = f"more_models.{name}"
    assert judged(tmp_path / "healthy", name, *HABITS)[0].verdict == "parity"
    cause, site = first(judged(tmp_path / "timestep", name, "timestep")[0])
    assert cause == "input-cast" and site.startswith("input.timestep")
    result, (_, layer) = judged(tmp_path / "layer", name, "layer")
    assert first(result) == ("weight-value", layer)
