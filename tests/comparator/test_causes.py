"""Every planted fault gets its cause and site, and nothing else is reported."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from paritycheck import compare
from paritycheck.report.terminal import render
from tests.support import ROOT

BLOCK, LATER = "transformer_blocks.0", "transformer_blocks.1"
ISLAND = "time_text_embed.timestep_embedder.linear_1"
COND, TIMESTEP, LATENT = "input.encoder_hidden_states", "input.timestep", "input.hidden_states"

# scenario: cause, site, confidence, and words that the finding must have
FAULTS = {
    "timestep_whole": ("input-cast", TIMESTEP, "confirmed", "cut to a whole number"),
    "timestep_in_other_units": ("input-cast", TIMESTEP, "confirmed", "times 0.001"),
    "timestep_through_half_sigma": ("input-cast", TIMESTEP, "confirmed", "held in fp16"),
    "timestep_cast_in_rollout": ("input-cast", TIMESTEP, "confirmed", "the trainer's value, cast to fp16"),
    "timestep_of_the_next_step": ("input-value", TIMESTEP, "confirmed", "step index is off"),
    "timestep_of_another_shift": ("schedule", TIMESTEP, "likely", "train 2, rollout 3"),
    "cond_two_casts": ("input-cast", COND, "confirmed", "cast through fp16"),
    "cond_cast_in_rollout": ("input-cast", COND, "confirmed", "the trainer's value, cast through fp16"),
    "cond_chopped": ("input-cast", COND, "confirmed", "without rounding"),
    "cond_noisy": ("input-value", COND, "confirmed", "No cast explains it"),
    "conds_mixed_up": ("input-value", COND, "confirmed", "rows are mixed up"),
    "cond_padded": ("padding", COND, "confirmed", "trainer's tensor goes on with zeros on the right"),
    "cond_padded_in_rollout": ("padding", COND, "confirmed", "rollout's tensor goes on with zeros"),
    "latents_scaled": ("input-cast", LATENT, "confirmed", "times 1.5305"),
    "latents_fp8": ("input-cast", LATENT, "confirmed", "float8_e4m3fn"),
    "one_stranger": ("input-value", LATENT, "likely", "2 train rows have no rollout row"),
    "other_dtype": ("compute-dtype", "model", "confirmed", "train fp16, rollout bf16"),
    "linear_in_fp32": ("compute-dtype", f"{BLOCK}.ff.net.2", "confirmed", "train bf16, rollout fp32"),
    "weight_rounded": ("weight-cast", f"{LATER}.attn.norm_q", "confirmed", "cast to fp16"),
    "weight_rounded_digests_only": ("weight-cast", f"{LATER}.attn.norm_q", "confirmed", "cast to fp16"),
    "weight_fp8": ("weight-cast", f"{BLOCK}.ff.net.2", "confirmed", "float8_e4m3fn"),
    "weight_other": ("weight-value", f"{LATER}.ff.net.2", "confirmed", "Its bias differs"),
    "no_sync": ("weight-value", f"{BLOCK}.attn.to_q", "confirmed", "stale"),
    "adapter_permuted": ("weight-value", f"{BLOCK}.attn.to_k", "confirmed", "permuted"),
    "adapter_partly_bound": ("lora-missing", f"{LATER}.attn.to_k", "confirmed", "5 of 6 layers"),
    "adapter_alpha": ("lora-scale", f"{LATER}.attn.to_v", "confirmed", "train 2, rollout 0.5"),
    "adapter_scale_folded": ("lora-scale", f"{BLOCK}.attn.to_q", "likely", "0.3333 times"),
    "adapter_merged": ("lora-merge", f"{BLOCK}.attn.to_q", "confirmed", "of the update's norm"),
    "adapter_merged_and_unloaded": ("lora-merge", f"{BLOCK}.attn.to_q", None, "of the update's norm"),
    "dropout": ("randomness", f"{BLOCK}.ff.net.1", "confirmed", "p = 0.1"),
    "adapter_dropout": ("randomness", f"{BLOCK}.attn.to_v", "confirmed", "p = 0.1"),
    "other_eps": ("kernel", f"{LATER}.attn.norm_q", "confirmed", "eps"),
    "norm_rounds_twice": ("kernel", f"{LATER}.attn.norm_k", "likely", "that rounding could make"),
    "linear_in_halves": ("kernel", f"{BLOCK}.ff.net.2", "likely", "that rounding could make"),
    "kernel_with_ops": ("kernel", f"{LATER}.attn.norm_k", None, "First operator that differs"),
    "output_bent": ("unknown", f"{LATER}.ff.net.0.proj", "likely", "more than rounding"),
    "work_between_children": ("unknown", BLOCK, "likely", f"computes for {BLOCK}.norm2"),
    "guidance": ("cfg", "step.model_output", "confirmed", "g = 3.5"),
    "guidance_in_rollout": ("cfg", "step.model_output", "confirmed", "g = 7"),
    "cfg_formula": ("cfg", "step.model_output", "confirmed", "train g*pos + (1 - g)*neg"),
    "cfg_in_fp32": ("cfg", "step.model_output", "confirmed", "dtype of the CFG arithmetic"),
    "branches_swapped": ("cfg", "step.model_output", "confirmed", "branches swapped"),
    "no_negative_branch": ("cfg", COND, "confirmed", "CFG branch that the trainer did not"),
    "shift": ("schedule", "step.sigmas", "confirmed", "shift is train 2, rollout 3"),
    "sigmas_rounded": ("schedule", "step.sigmas", "confirmed", "cast through bf16"),
    "noise_level": ("schedule", "step.std", "confirmed", "train 0.8, rollout 0.7"),
    "step_type": ("schedule", "step.std", "confirmed", "pi / 2), and the rollout's that of Flow-SDE"),
    "mean_reordered": ("schedule", "step.mean", "likely", "order of operations"),
    "mean_in_half": ("schedule", "step.mean", "confirmed", "cast through bf16"),
    "next_latent_rounded": ("latent-rounding", "step.prev_sample", "confirmed", "float8_e4m3fn"),
    "log_prob_without_constants": ("log-prob", "step.log_prob", "confirmed", "rollout's log-prob lacks the constant"),
    "weight_transposed": ("weight-layout", f"{LATER}.attn.to_out.0", "confirmed", "transposed"),
    "cond_in_another_order": ("token-order", COND, "confirmed", "same tokens"),
    "feed_forward_skipped": ("skipped", f"{LATER}.ff", "confirmed", "The trainer did not run"),
    "adapter_copied_once": ("stale-cache", f"{BLOCK}.attn.to_q", "likely", "one side's forward used older ones"),
    "block_cache": ("skipped", BLOCK, "confirmed", "at step 2"),
}

STACKED = {
    "island_in_the_trainer": [("weight-cast", ISLAND), ("compute-dtype", ISLAND)],
    "stacked_cast_scale_cfg": [
        ("input-cast", TIMESTEP),
        ("lora-scale", f"{LATER}.attn.to_v"),
        ("cfg", "step.model_output"),
    ],
    "stacked_harmless_kernel_shift": [
        ("kernel", f"{LATER}.attn.norm_k"),
        ("schedule", "step.sigmas"),
    ],
    "stacked_padding_dropout_weight": [
        ("padding", COND),
        ("randomness", f"{BLOCK}.ff.net.1"),
        ("weight-value", f"{LATER}.ff.net.2"),
    ],
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(judged, name):
    cause, site, confidence, words = FAULTS[name]
    result = judged(name)
    assert result.verdict == "mismatch"
    assert [(finding.cause, finding.site) for finding in result.findings] == [(cause, site)]
    (finding,) = result.findings
    assert confidence in (None, finding.confidence)
    assert words in " ".join([finding.summary, *finding.evidence])


@pytest.mark.parametrize("name", STACKED)
def test_stacked_faults_are_all_named(judged, name):
    assert [(finding.cause, finding.site) for finding in judged(name).findings] == STACKED[name]


@pytest.mark.parametrize("name", FAULTS)
def test_one_screen_is_enough_to_act_on(judged, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    result = judged(name)
    lines, (finding,) = render(result).splitlines(), result.findings
    top = " ".join(" ".join(lines).split())
    assert len(lines) <= 24 and top.startswith("MISMATCH") and "unknown" not in top and "bit-exact" not in lines[0]
    assert f"1. {finding.title or finding.cause} at {finding.site}" in top and f"Fix: {finding.fix}" in top
    assert {place.side for place in finding.places} == {"train", "rollout"}
    assert all(Path(place.location).name in top for place in finding.places)


def test_no_waivers_are_offered_that_would_leave_a_mismatch(judged):
    result = judged("weight_rounded_digests_only")
    unequal = [site for site in result.sites if site.fails]
    assert "[[waivers]]" not in render(replace(result, tightest=result.tightest[:1]), verbose=True)
    assert "[[waivers]]" in render(
        replace(result, tightest=result.tightest[:1], sites=tuple(unequal[-1:])), verbose=True
    )


def test_latents_in_another_order_are_named_though_no_row_pairs(judged):
    result = judged("latents_transposed")
    assert (result.verdict, [(one.cause, one.site) for one in result.findings]) == (
        "inconclusive",
        [("token-order", LATENT)],
    )
    assert judged("fresh_noise").findings == ()


def test_only_a_recipes_fix_names_the_recipes_keys(lab, tmp_path):
    dump = shutil.copytree(lab / "timestep_cast_in_rollout", tmp_path / "dump")
    assert "recipe" not in compare(dump).findings[0].fix
    (dump / "recipe.toml").write_text('family = "sd3"')
    assert compare(dump).findings[0].fix.endswith("For this recipe, give --set policy.timestep=fp16.")


def test_another_next_latent_is_not_called_rounding(judged):
    assert judged("next_latent_rounded").log_prob.latent_rounding is None


def test_a_fault_behind_rounding_is_found_by_a_replay(lab):
    assert [finding.cause for finding in compare(lab / "fault_behind_rounding").findings] == ["kernel"]
    found = compare(lab / "fault_behind_rounding", accept="rounding").findings
    assert [(one.site, one.accepted) for one in found] == [
        (f"{LATER}.ff.net.0.proj", False),
        (f"{BLOCK}.ff.net.2", True),
    ]


def test_a_larger_batch_is_parity_or_batch_shape(judged):
    # Which kernels depend on the batch varies with the CPU.
    result = judged("larger_batches")
    assert (result.rows.paired, result.rows.unpaired_train) == (16, 0)
    assert {finding.cause for finding in result.findings} == (
        {"batch-shape"} if result.verdict == "mismatch" else set()
    )
    assert all(f.settings == {"train.cfg": "split", "train.micro_batch": "1"} for f in result.findings)


def test_a_cast_that_autocast_makes_anyway_is_no_fault_and_the_report_names_it(judged):
    result = judged("pooled_harmless")
    assert (result.verdict, result.findings) == ("parity", ())
    assert any("input.pooled_projections" in note for note in result.notes)


def test_symptoms_are_counted_and_one_cause_in_every_block_is_one_finding(judged):
    result = judged("cond_chopped")
    unequal = result.tensors.compared - result.tensors.bit_exact
    steps = sum(site.compared - site.bit_exact for site in result.sites if site.site.startswith("step."))
    assert result.findings[0].downstream == unequal - steps - result.rows.paired
    assert len(judged("adapter_scale_folded").findings[0].sites) == 6


def test_without_values_the_command_that_captures_them_is_given(judged):
    (finding,) = judged("kernel_digests_only").findings
    assert (finding.cause, finding.confidence) == ("kernel", "likely")
    assert "--values all" in finding.capture


def test_the_gap_is_split_into_its_parts(judged):
    clean, faulty = judged("clean").log_prob, judged("weight_other").log_prob
    assert clean.model_error == clean.model_output_max_abs_diff == 0 < faulty.model_error
    assert clean.latent_rounding == pytest.approx(clean.log_prob_mean_abs_diff, abs=1e-6)
    assert faulty.latent_rounding == pytest.approx(clean.latent_rounding)
    assert max(clean.formula_rounding, faulty.formula_rounding) < 1e-6
    assert [(step.step, step.samples) for step in clean.steps] == [(0, 4), (2, 4)]
    assert judged("fp32").log_prob.clipfrac == 0
