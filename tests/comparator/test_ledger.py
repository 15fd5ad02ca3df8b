"""Runs that are not shaped like ours: each fault is caught, and each healthy loop beside it passes."""

import shutil
from collections import Counter

import pytest

from paritycheck import InputError, compare, label, record
from paritycheck.dump.reader import open_dump
from tests.labs import programs
from tests.labs.forks import LOOP_TAP, captured, dump_loop, dump_pair, loop

BOTH_WAYS = pytest.mark.parametrize("tapped", [True, False], ids=["tapped", "untapped"])


def judged(*dumps, **options):
    """Compare, and check that the ledger adds up to what the dumps hold."""
    result = compare(*dumps, **options)
    held = Counter()
    for event in (event for dump in dumps for folder in open_dump(dump).folders for event in folder.events):
        held["row" if event.record.kind == "call" else "step"] += len(event.digests)
    for what in ("row", "step"):
        assert sum(entry.count for entry in result.ledger if entry.what == what) == held[what]
    if any(entry.effect == "fault" for entry in result.ledger) and not options:
        assert result.verdict == "mismatch" and result.failures and result.standing
    assert result.verdict != "inconclusive" or result.doubts
    rows = result.rows
    assert rows.paired + rows.unpaired_train + rows.not_judged == sum(rows_by_disposition(result).values())
    return result


def rows_by_disposition(result, side="train"):
    return {entry.disposition: entry.count for entry in result.ledger if (entry.side, entry.what) == (side, "row")}


def run(folder, **options):
    return judged(*dump_loop(folder, **options)[0])


def causes(result):
    return [finding.cause for finding in result.findings]


# ---- Which pass is the rollout


@BOTH_WAYS
@pytest.mark.parametrize("fault", [None, "weights"])
def test_a_recompute_is_never_the_rollout(tmp_path, tapped, fault):
    dumps, _ = dump_loop(tmp_path / "run", split=True, tapped=tapped, recompute=True, fault=fault)
    for paths in (dumps, [tmp_path / "run"]):
        result = judged(*paths)
        assert (result.verdict, causes(result)) == (("mismatch", ["weight-value"]) if fault else ("parity", []))
        assert rows_by_disposition(result) == {"judged": 64}
    if tapped:
        with pytest.raises(InputError, match="train side alone"):
            compare(dumps[1])
    else:
        alone = judged(dumps[1])
        assert alone.verdict == "inconclusive" and "may only recompute old log-probs" in alone.doubts[0]


@BOTH_WAYS
@pytest.mark.parametrize(("fault", "when"), [(None, None), ("off_by_one", None), ("off_by_one", "i==3")])
def test_a_recompute_beside_the_sampler(tmp_path, tapped, fault, when):
    result = run(tmp_path, tapped=tapped, recompute=True, fault=fault, when=when)
    assert result.verdict == ("mismatch" if fault else "parity")
    assert result.rows.rollout == 32


@pytest.mark.parametrize(
    ("tapped", "name", "verdict"), [(False, None, "inconclusive"), (True, None, "parity"), (False, "rollout", "parity")]
)
def test_a_sampler_that_shows_no_draw_needs_a_tap_or_a_label(tmp_path, tapped, name, verdict):
    result = run(tmp_path, program=programs.with_own_generator, tapped=tapped, name=name)
    assert result.verdict == verdict
    assert verdict == "parity" or ("--tap" in result.doubts[0] and 'label("rollout")' in result.doubts[0])


@pytest.mark.parametrize("ahead", [False, True])
def test_an_old_policy_on_fresh_noise_is_not_the_rollout(tmp_path, ahead):
    result = run(tmp_path, program=programs.noising_afresh, tapped=False, ahead=ahead)
    assert result.verdict == "parity" and result.nft.old_rows == result.nft.policy_rows == 16


# ---- CFG branches


@pytest.mark.parametrize("same_noise", [False, True])
def test_each_pass_needs_both_branches(tmp_path, same_noise):
    options = {"tapped": False, "cfg": "split", "recompute": True, "same_noise": same_noise, "steps": [0]}
    result = run(tmp_path / "fault", program=programs.with_grad_pass_unguided, **options)
    assert (result.verdict, causes(result)) == ("mismatch", ["cfg"])
    assert rows_by_disposition(result) == {"judged": 8, "missing-branch": 4}
    assert run(tmp_path / "control", program=programs.with_negative_branch_detached, **options).verdict == "parity"


@BOTH_WAYS
def test_shared_noise_is_no_second_branch(tmp_path, tapped):
    result = run(tmp_path, tapped=tapped, cfg=None, same_noise=True, shuffle=True, updates=2, B=4, epochs=2)
    assert (result.verdict, rows_by_disposition(result)) == ("parity", {"judged": 32, "off-policy": 32})


# ---- The log-prob and the step's settings

LOG_PROB_FAULTS = {
    "lp_nan": "The trainer's log-prob is NaN",
    "lp_sign": "has the other sign",
    "lp_factor": "times the factor 2.",
    "lp_offset": "plus the constant 0.25.",
    "lp_sum": "The trainer sums over the 256 elements",
    "lp_half": "rounded to bf16",
}


@pytest.mark.parametrize("ret", ["all", "lp"])
@pytest.mark.parametrize("fault", LOG_PROB_FAULTS)
def test_a_wrong_log_prob_from_equal_means_is_named(tmp_path, fault, ret):
    result = run(tmp_path, fault=fault, ret=ret, batches=1)
    assert (result.verdict, causes(result)[:1]) == ("mismatch", ["log-prob"])
    assert LOG_PROB_FAULTS[fault] in result.findings[0].summary


@pytest.mark.parametrize("rounded", ["clean", "next-rounded-loop"])
def test_a_missing_constant_is_named_and_not_recorded(tmp_path, rounded):
    dumps, _ = dump_pair(tmp_path, f"logprob-const+{rounded}")
    result = judged(*dumps)
    assert (result.verdict, causes(result)) == (
        "mismatch",
        ["log-prob", *["rounded-after-scoring"] * (rounded != "clean")],
    )
    assert "The rollout's log-prob lacks the constant -log(std) - log(sqrt(2*pi))." in result.findings[0].summary
    with pytest.raises(InputError, match=r"nothing was recorded, since the run fails parity at step\.log_prob"):
        record(*dumps, standard=tmp_path / "standard.json")
    assert not (tmp_path / "standard.json").exists()


@pytest.mark.parametrize("fault", [None, "noise_level"])
def test_a_step_without_its_mean_is_judged_by_its_settings_and_its_log_prob(tmp_path, fault):
    result = run(tmp_path, fault=fault, ret="two")
    assert (result.verdict, causes(result)[:2]) == (("mismatch", ["schedule", "log-prob"]) if fault else ("parity", []))
    assert not fault or "noise level is train 0.35, rollout 0.7" in result.findings[0].summary


def test_the_step_sites_that_one_side_lacks_are_listed(tmp_path):
    file, capture = str(tmp_path / "trajectories.pt"), {"taps": (LOOP_TAP,)}
    captured(tmp_path / "rollout", loop, "rollout", capture=capture, file=file)
    captured(tmp_path / "train", loop, "train", capture=capture, file=file, ret="two")
    result = judged(tmp_path / "rollout", tmp_path / "train")
    assert (result.verdict, result.coverage.one_sided) == ("parity", ((), ("step.mean", "step.std")))
    sites = {(entry.side, entry.disposition): entry.count for entry in result.ledger if entry.what == "site"}
    assert sites["rollout", "one-sided"] == 2 and sites["train", "consulted"] == 3
    # The sigmas in use are compared under a name of their own.
    assert sites["train", "judged"] == len(result.sites) - 1


# ---- What shows nothing


@pytest.mark.parametrize("split", [False, True])
def test_a_misspelt_tap_is_no_pass(tmp_path, split):
    result = run(tmp_path, split=split, capture={"taps": ("tests.labs.loop:sde_stpe",)})
    assert result.verdict == "inconclusive" and "--tap tests.labs.loop:sde_stpe recorded nothing" in result.doubts[0]


@BOTH_WAYS
def test_nan_on_both_sides_is_no_pass(tmp_path, tapped):
    result = run(tmp_path, split=True, tapped=tapped, program=programs.with_model, change="NaN")
    assert (result.verdict, rows_by_disposition(result)) == ("inconclusive", {"not-finite": 32})


def test_a_dump_is_not_compared_with_a_copy_or_a_part_of_itself(tmp_path):
    ((dump,), _), ((again,), _) = dump_loop(tmp_path / "one"), dump_loop(tmp_path / "two")
    (tmp_path / "link").symlink_to(dump)
    for other in (shutil.copytree(dump, tmp_path / "copy"), tmp_path / "link", next(dump.glob("process-*"))):
        with pytest.raises(InputError, match="given twice"):
            compare(dump, other)
    assert compare(dump, again).verdict == "parity"


# ---- The budget


@pytest.mark.parametrize("fault", [None, "cond_roll"])
def test_a_spent_budget_excuses_no_captured_row(tmp_path, fault):
    result = run(tmp_path, cfg=None, epochs=6, fault=fault, when="i>0", capture={"budget": 1_000_000})
    assert (result.verdict, result.rows.left_out) == ("mismatch" if fault else "parity", 0)
    assert "where the budget stopped the capture" in result.stopped
    assert any(warning.startswith("budget: Capture stopped before the run did") for warning in result.warnings)


@pytest.mark.parametrize(("fault", "same_noise"), [(None, False), (None, True), ("cond_roll", False)])
def test_a_capped_rollout_excuses_only_what_it_left_out(tmp_path, fault, same_noise):
    options = {"file": str(tmp_path / "trajectories.pt"), "cfg": None, "batches": 8, "same_noise": same_noise}
    captured(tmp_path / "rollout", loop, "rollout", capture={"budget": 1_000_000}, **options)
    captured(tmp_path / "train", loop, "train", fault=fault, when="i>0", **options)
    result = judged(tmp_path / "rollout", tmp_path / "train")
    assert result.verdict == ("mismatch" if fault else "parity")
    assert 0 < result.rows.paired == 64 - result.rows.left_out < 64
    # With another prompt than the last recorded call's, a row may be the branch that the budget cut off.
    assert result.rows.rollout - result.rows.paired in ((0, 2) if fault else (0,))


# ---- Replicas


@pytest.mark.parametrize("steps", [None, [1, 2]], ids=["first step trained", "first step untrained"])
@pytest.mark.parametrize("change", [None, "stale"])
def test_replicas_with_equal_inputs_must_agree(tmp_path, change, steps):
    file = str(tmp_path / "trajectories.pt")
    captured(tmp_path / "rollout", programs.with_model, "rollout", change=change, file=file)
    captured(tmp_path / "rollout", loop, "rollout", file=file)
    captured(tmp_path / "train", loop, "train", file=file, steps=steps)
    result = judged(tmp_path / "rollout", tmp_path / "train")
    assert (result.verdict, causes(result)) == (("mismatch", ["weight-value"]) if change else ("parity", []))


# ---- Healthy loops


@pytest.mark.parametrize("kind", ["warm-up", "validation"])
@pytest.mark.parametrize("place", ["before_sample", "before_train", "after_backward", "end"])
@pytest.mark.parametrize("split", [False, True])
def test_a_stray_forward_is_no_fault_wherever_it_falls(tmp_path, split, place, kind):
    options = {
        "split": split,
        "tapped": False,
        "program": programs.with_stray,
        "place": place,
        "kind": kind,
        "batches": 1,
    }
    result = run(tmp_path / "healthy", **options)
    assert (result.verdict, result.rows.paired) == ("parity", 16)
    assert result.rows.stray + result.rows.rollout > 16


def test_a_stray_forward_hides_no_fault(tmp_path):
    options = {"program": programs.with_stray, "place": "before_train", "tapped": False}
    assert run(tmp_path, fault="x_noise", when="i==2", **options).verdict == "mismatch"


@pytest.mark.parametrize(("name", "verdict"), [(None, "mismatch"), ("reference", "mismatch"), ("ignore", "parity")])
def test_only_the_label_ignore_excuses_a_pass_with_grad(tmp_path, name, verdict):
    result = run(tmp_path, program=programs.with_stray, place="before_train", kind="with grad", name=name)
    assert (result.verdict, result.rows.ignored) == (verdict, 4 * (name == "ignore"))
    assert verdict == "parity" or 'label("ignore")' in result.findings[0].fix


def test_an_unknown_label_is_refused():
    with pytest.raises(InputError, match="rollout, train, reference, ignore"), label("refrence"):
        pass


@pytest.mark.parametrize("fault", [None, "weights"])
def test_a_step_at_a_rate_of_zero_is_no_update(tmp_path, fault):
    result = run(tmp_path, split=True, program=programs.saving_optimizer_state, fault=fault)
    assert (result.verdict, result.rows.paired) == ("mismatch" if fault else "parity", 32)


@BOTH_WAYS
@pytest.mark.parametrize("fault", [None, "t_round"])
def test_an_update_by_hand_is_an_update(tmp_path, tapped, fault):
    result = run(tmp_path, tapped=tapped, opt="manual", epochs=2, updates=2, fault=fault, when="e==1")
    assert result.verdict == ("mismatch" if fault else "parity")
    assert rows_by_disposition(result) == {"judged": 32, "off-policy": 32}


@pytest.mark.parametrize("name", [None, "reference"])
@pytest.mark.parametrize(("fault", "restore"), [(None, True), ("weights", True), (None, False)])
def test_a_swapped_reference_is_no_fault_and_excuses_none(tmp_path, name, fault, restore):
    result = run(tmp_path, split=True, program=programs.with_swapped_reference, name=name, fault=fault, restore=restore)
    assert result.verdict == ("parity" if restore and not fault else "mismatch")
    assert not restore or rows_by_disposition(result) == {"judged": 32, "reference" if name else "swapped": 32}


@pytest.mark.parametrize("fault", [None, "x_noise"])
def test_a_reentrant_checkpoint_is_a_pass_with_grad(tmp_path, fault):
    result = run(tmp_path, ckpt="whole_reentrant", opt="manual", fault=fault, when="i==2")
    assert result.verdict == ("mismatch" if fault else "parity")


@pytest.mark.parametrize("faults", ["clean", "autocast-cache-fixed", "qwen-txt8", "qwen"])
def test_a_healthy_pair_has_parity_and_no_warning(tmp_path, faults):
    result = judged(*dump_pair(tmp_path, faults)[0])
    assert (result.verdict, result.warnings) == ("parity", ())


@pytest.mark.parametrize(
    ("faults", "verdict"), [("qwen-txt8+batch-size", "parity"), ("qwen-txt8+rope-length", "mismatch")]
)
def test_a_table_that_one_side_cut_into_rows(tmp_path, faults, verdict):
    result = judged(*dump_pair(tmp_path, faults)[0])
    assert ("pos_embed[1]" in result.coverage.incomparable) == (verdict == "parity")
    # Another batch size may round otherwise, which depends on the CPU. That is then all that differs.
    if verdict == "parity" and causes(result) == ["batch-shape"]:
        assert not any(site.site.startswith("pos_embed") for site in result.sites if site.fails)
    else:
        assert (result.verdict, causes(result)[:1]) == (verdict, ["padding"] * (verdict == "mismatch"))


# ---- Bit-exact, and spoiled

SPOILED = {
    "next-rounded-loop": ("rounded-after-scoring", "The next latent is rounded after it was scored"),
    "one-traj": ("one-trajectory", "One trajectory is trained as 2 samples"),
    "autocast-cache": ("stale-cache", "The weights changed and the output did not: 40 train rows"),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_bit_exact_run_that_spoils_training_is_a_mismatch_until_its_rule_is_accepted(tmp_path, fault):
    dumps, truth = dump_pair(tmp_path, fault)
    result, (rule, words) = judged(*dumps), SPOILED[fault]
    (finding,) = result.findings
    assert (result.verdict, finding.cause) == ("mismatch", rule) and finding.summary.startswith(words)
    assert finding.places and result.tensors.bit_exact == result.tensors.compared
    if fault == "next-rounded-loop":
        clipped = sum(abs(gap) > 1e-4 for gap in truth["gaps"]) / len(truth["gaps"])
        assert f"puts {clipped:.0%} of the samples" in finding.summary
        assert judged(*dumps, clip_range=0.1).verdict == "parity"
    assert fault != "autocast-cache" or truth["kl"] == 0
    accepted = judged(*dumps, accept=rule)
    assert (accepted.verdict, accepted.failures, accepted.findings[0].accepted) == ("equivalent", (), True)
    assert judged(*dumps, accept="clipped").verdict == "mismatch"


@pytest.mark.parametrize("change", ["zero B", "zero B and half scale"])
def test_another_scale_is_warned_of_while_b_is_zero(tmp_path, change):
    result = run(tmp_path, split=True, program=programs.with_model, change=change, side="rollout")
    assert result.verdict == "parity"
    assert ["scale is train 2, rollout 1 " in warning for warning in result.warnings] == [True] * ("half" in change)


def test_training_some_samples_once_is_no_warning(tmp_path):
    assert run(tmp_path, dup=True, B=4, subset=[0, 2]).warnings == ()
