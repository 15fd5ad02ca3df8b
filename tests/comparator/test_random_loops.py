"""Loops drawn at random, with one fault or none, are judged as their own log-prob gaps say.

`python -m tests.comparator.test_random_loops DRAWS [FIRST SEED [KIND]]` prints each wrong verdict,
and the counts. The kinds are the keys of DRAWS.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from paritycheck import InputError, compare
from paritycheck.dump.reader import open_dump
from tests.labs import chain, forks, kernels, shapes
from tests.labs.forks import captured, dump_loop

DIT_FAULTS = ["t_round", "x_round", "x_scale", "x_noise", "off_by_one", "cond_roll", "cond_wrong", "x_nan", "weights"]
CFG_FAULTS = ["no_cfg", "neg_is_pos", "swap_cfg", "guidance"]
STEP_FAULTS = ["next_roll", "noise_level", "lp_nan", "lp_offset", "lp_factor", "lp_sign"]
# Above what fp32 arithmetic leaves in a log-prob near 1.
FAULTY_GAP = 1e-5
# The first finding that each fault must get.
CAUSES = {
    **dict.fromkeys(["t_round", "x_round", "x_scale", "cond_wrong"], "input-cast"),
    **dict.fromkeys(["x_noise", "off_by_one", "cond_roll", "x_nan", "next_roll"], "input-value"),
    **dict.fromkeys(CFG_FAULTS, "cfg"),
    **dict.fromkeys(["lp_nan", "lp_offset", "lp_factor", "lp_sign"], "log-prob"),
    "noise_level": "schedule",
    "weights": "weight-value",
}


def draw(seed):
    chance = random.Random(seed)
    pick = chance.choice
    split = chance.random() < 0.4
    options = {
        "seed": seed,
        "split": split,
        "tapped": chance.random() < 0.6,
        "cfg": pick([None, "joint", "split"]),
        "B": pick([2, 2, 4]),
        "epochs": 1 if split else pick([1, 2, 3]),
        "updates": pick([1, 2]),
        "opt": pick(["adamw", "adamw", "manual"]),
        "kl": pick([None, None, "before", "after", "copy"]),
        "ckpt": pick([None, None, None, "blocks", "reentrant", "whole", "whole_reentrant"]),
        "ret": pick(["all", "all", "two", "lp"]),
        "steps": pick([None, None, [0, 1], [1, 3]]),
        "layers": 1,
    }
    options |= {name: chance.random() < 0.3 for name in ("shuffle", "recompute", "evalpass", "dup", "same_noise")}
    if chance.random() < 0.25:
        options["capture"] = {"budget": pick([1_000_000, 1_500_000, 2_200_000])}
    if chance.random() < 0.55:
        faults = DIT_FAULTS + STEP_FAULTS + CFG_FAULTS * bool(options["cfg"])
        options["fault"] = pick([fault for fault in faults if split or fault != "weights"])
        options["when"] = pick([None, None, "i>0", "i==1", "b==0", "e==0 and i<2"])
    return options


def outcome(seed, folder):
    """How the verdict stands to the truth: "right", one of `limits`, or what is wrong."""
    options = draw(seed)
    dumps, gaps = dump_loop(folder, **options)
    try:
        result = compare(*dumps)
        verdict, causes = result.verdict, [finding.cause for finding in result.findings]
    except InputError:
        verdict, causes = "inconclusive", []
    fault, moved = options.get("fault"), any(not gap <= FAULTY_GAP for gap in _seen(gaps, dumps[-1], options))
    if verdict == "mismatch" and not fault:
        return "false alarm"
    if verdict == "parity" and moved and options["split"] and result.stopped and result.rows.left_out:
        return "the rollout's half of the budget ends before the rows that have the fault"
    if verdict == "parity":
        return "false pass" if moved else HARMLESS if fault else "right"
    if verdict == "mismatch" and causes[0] == CAUSES[fault]:
        return "right"
    seen = causes[0] if verdict == "mismatch" else verdict
    return next((reason for reason, outcomes in limits(options, dumps).items() if seen in outcomes), f"wrong: {seen}")


HARMLESS = "the fault changes nothing in the part that was captured"


def limits(options, dumps):
    """What the dumps of this loop cannot show, each with the first findings or the verdict that it gets instead."""
    fault, found = options.get("fault") or "", {}
    calls = [event.record for event in open_dump(dumps[-1]).folders[0].events if event.record.kind == "call"]
    if any(folder.capped for dump in dumps for folder in open_dump(dump).folders) and sum(c.grad for c in calls) < 2:
        found["the budget ends the capture before one whole pass with grad"] = {"inconclusive"}
    trained = options["steps"] or range(4)
    everywhere = not options.get("when") or all(eval(options["when"], {"b": 1, "i": i, "e": 0}) for i in trained)
    if fault in ("x_nan", "x_noise") and everywhere:
        found["no trained latent is left that could pair"] = {"inconclusive", "gradient"}
    if fault in ("guidance", "swap_cfg", *STEP_FAULTS) and not options["tapped"]:
        found["with neither step recorded, a wrong step and wrong old log-probs move the ratio alike"] = {
            "old-log-prob",
            "schedule",
            *["gradient"] * (fault == "lp_nan"),
        }
    return found


def _seen(gaps, dump, options):
    """The gaps of the on-policy passes that ended before the budget did."""
    (folder,) = open_dump(dump).folders
    if not folder.capped:
        return gaps
    calls = sum(event.record.kind == "call" and event.record.grad for event in folder.events)
    passes = calls // (2 if options["cfg"] == "split" else 1) - 1
    per_epoch = 2 * len(options["steps"] or range(4))
    on_policy = per_epoch // options["updates"]
    return gaps[: max(passes, 0) // per_epoch * on_policy + min(max(passes, 0) % per_epoch, on_policy)]


# A timestep of the next step, a NaN in the trainer alone, and a budget that ends before the first pass with grad.
QUICK = {*range(26), 89, 105, 121, 138}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.extended] * (n not in QUICK)) for n in range(150)])
def test_a_fault_is_named_and_a_healthy_loop_passes(seed, tmp_path):
    assert not outcome(seed, tmp_path).startswith(("false", "wrong")), draw(seed)


@pytest.mark.parametrize(("steps", "verdict"), [([1, 2], "mismatch"), ([3], "equivalent")])
def test_a_wrong_log_prob_behind_other_kernels_in_bf16_is_never_passed_in_silence(tmp_path, steps, verdict):
    """No row follows the last step, so its gain is not known."""
    options = {"kernels": "sampler", "dtype": "bfloat16", "fault": "lp_offset", "steps": steps, "layers": 1}
    dumps, _ = dump_loop(tmp_path, tapped=False, capture={"values": "sample"}, **options)
    result = compare(*dumps, accept="rounding")
    told = [*(finding.cause for finding in result.standing), *(text.partition(":")[0] for text in result.warnings)]
    assert (result.verdict, told) == (verdict, ["old-log-prob"])


@pytest.mark.parametrize("seed", [123, pytest.param(133, marks=pytest.mark.extended), 211])
def test_a_healthy_loop_behind_other_kernels_in_bf16_is_equivalent(tmp_path, seed):
    """A slope that is fitted through a small latent's noise, and a round whose first samples are trained late."""
    options = {"kernels": "sampler" if seed % 3 else "no_grad", "dtype": "bfloat16", "capture": {"values": "sample"}}
    result = compare(*dump_loop(tmp_path, **draw(seed) | options)[0], accept="rounding")
    assert result.verdict == "equivalent", (result.standing, result.doubts)


def test_rounding_that_is_in_doubt_comes_after_a_wrong_latent(tmp_path):
    dumps, _ = dump_loop(tmp_path, kernels="sampler", fault="x_noise", when="i==1", layers=1)
    assert [finding.cause for finding in compare(*dumps, accept="rounding").findings][:2] == ["input-value", "kernel"]


def behind_kernels(draw_one):
    def drawn(seed):
        options, rule = draw_one(seed)
        return options | {"kernels": kernels.KINDS[seed % len(kernels.KINDS)]}, rule

    return drawn


DRAWS = {"training": chain.draw, "nft": shapes.nft, "sequence": shapes.sequence}
DRAWS |= {f"{kind}+kernels": behind_kernels(DRAWS[kind]) for kind in ("training", "nft")}
LIMITS = {"training": chain.limit, "nft": shapes.nft_limit}


def outcome_of_training(kind, seed, folder):
    """The same for a loop with habits, and perhaps a fault, of its loss, its update or its ranks."""
    options, rule = DRAWS[kind](seed)
    kind, _, inexact = kind.partition("+")
    if kind == "training":
        dumps = dump_loop(folder, **options)[0]
    else:
        captured(folder, getattr(forks, kind), **options)
        dumps = [folder]
    try:
        result = compare(*dumps)
    except InputError as error:
        return f"wrong: {error}"
    seen = [*(finding.cause for finding in result.findings), *(f"a warning, {text}" for text in result.warnings)]
    passes = result.verdict == "parity"
    # With no flag, rounding is reported too, and after every fault.
    if inexact and result.findings and all(finding.is_rounding for finding in result.findings):
        passes, seen = not (result.failures or result.doubts), seen[len(result.findings) :]
    if not rule:
        return "right" if passes and not seen else f"false alarm: {seen or result.verdict}"
    if seen and seen[0] in rule.split():
        return "right"
    limit = (passes or result.verdict != "mismatch") and kind in LIMITS and LIMITS[kind](options, result)
    return limit or f"{'false pass' if passes else 'wrong'}: {seen}"


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[pytest.mark.extended] * (seed >= quick))
        for kind, quick, count in (
            *[("training", 8, 150), ("nft", 6, 150), ("sequence", 2, 30)],
            *[("training+kernels", 0, 90), ("nft+kernels", 2, 60)],
        )
        for seed in range(count)
    ],
)
def test_a_fault_of_the_training_is_named_and_its_healthy_habits_pass(kind, seed, tmp_path):
    assert not outcome_of_training(kind, seed, tmp_path).startswith(("false", "wrong")), DRAWS[kind](seed)


if __name__ == "__main__":
    first, kind, counts = int(sys.argv[2]) if sys.argv[2:] else 0, "".join(sys.argv[3:]), Counter()
    for seed in range(first, first + int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as scratch:
            how = outcome_of_training(kind, seed, Path(scratch)) if kind else outcome(seed, Path(scratch))
        options, fault = DRAWS[kind](seed) if kind else (draw(seed), draw(seed).get("fault"))
        counts["with a fault" if fault else "healthy", how] += 1
        if how != "right":
            print(seed, how, options, flush=True)
    print(*(f"{count} {': '.join(both)}" for both, count in sorted(counts.items())), sep="\n")
