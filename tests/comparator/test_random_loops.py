"""Loops drawn at random, with one fault or none, are judged as their own log-prob gaps say.

`python -m tests.comparator.test_random_loops DRAWS [FIRST SEED]` prints each wrong verdict, and the counts.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from paritycheck import InputError, compare
from paritycheck.dump.reader import open_dump
from tests.labs.forks import dump_loop

DIT_FAULTS = ["t_round", "x_round", "x_scale", "x_noise", "off_by_one", "cond_roll", "cond_wrong", "x_nan", "weights"]
CFG_FAULTS = ["no_cfg", "neg_is_pos", "swap_cfg", "guidance"]
STEP_FAULTS = ["next_roll", "noise_level", "lp_nan", "lp_offset", "lp_factor", "lp_sign"]
# Above what fp32 arithmetic leaves in a log-prob near 1.
FAULTY_GAP = 1e-5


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
        options["capture"] = {"budget": pick([400_000, 600_000, 900_000])}
    if chance.random() < 0.55:
        faults = DIT_FAULTS + STEP_FAULTS + CFG_FAULTS * bool(options["cfg"])
        options["fault"] = pick([fault for fault in faults if split or fault != "weights"])
        options["when"] = pick([None, None, "i>0", "i==1", "b==0", "e==0 and i<2"])
    return options


def outcome(seed, folder):
    """How the verdict stands to the truth, and the verdict."""
    options = draw(seed)
    dumps, gaps = dump_loop(folder, **options)
    try:
        verdict = compare(*dumps).verdict
    except InputError:
        verdict = "inconclusive"
    if verdict == "inconclusive":
        return "inconclusive", verdict
    if verdict == "mismatch":
        # A planted fault may change bits and leave the log-prob as it was.
        return "right" if options.get("fault") else "false alarm", verdict
    return "false pass" if any(not gap <= FAULTY_GAP for gap in _seen(gaps, dumps[-1], options)) else "right", verdict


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


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(n, marks=pytest.mark.extended) for n in range(30, 150))])
def test_the_verdict_agrees_with_the_loops_own_gap(seed, tmp_path):
    how, _ = outcome(seed, tmp_path)
    options = draw(seed)
    # A budget may end the capture before the training, and a fault in every latent leaves nothing to pair.
    may_be_open = "capture" in options or options.get("fault")
    assert how == "right" or (how == "inconclusive" and may_be_open), options


if __name__ == "__main__":
    first, counts = int(sys.argv[2]) if sys.argv[2:] else 0, Counter()
    for seed in range(first, first + int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as scratch:
            how, verdict = outcome(seed, Path(scratch))
        counts[how, verdict, "with a fault" if draw(seed).get("fault") else "healthy"] += 1
        if how != "right":
            print(seed, how, draw(seed), flush=True)
    print(*(f"{count} {', '.join(kind)}" for kind, count in sorted(counts.items())), sep="\n")
