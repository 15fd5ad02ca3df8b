"""Each link from the rollout's noise to the update: its faults, and the healthy habits that look like them."""

import pytest
import torch

import paritycheck
from tests.labs import chain
from tests.labs.forks import captured, dump_loop
from tests.loss.test_ratio import said


def judged(folder, case, **options):
    options = {"toy": True, "T": 4, "steps": [0, 1]} | chain.options_of(case) | options
    return paritycheck.compare(*dump_loop(folder, tapped=False, capture={"models": ("Toy",)}, **options)[0])


def told(result, inexact=False):
    """In a loop with other kernels, rounding alone is taken for parity. It must come after every fault."""
    if inexact and result.findings and all(one.is_rounding for one in result.findings) and not result.failures:
        return ["parity"]
    return [result.verdict, *(f"{one.cause}: {one.kind}" for one in result.findings[:1])]


@pytest.mark.parametrize("case", chain.HEALTHY)
def test_a_healthy_habit_passes(tmp_path, case):
    result = judged(tmp_path, case)
    assert (told(result, "kernels" in case), result.warnings) == (["parity"], ()), said(result)
    assert result.loss.ratio and len(result.loss.updates) >= 3


@pytest.mark.parametrize("case", chain.FAULTS)
def test_a_fault_is_named(tmp_path, case):
    result = judged(tmp_path, case)
    assert told(result) == ["mismatch", chain.FAULTS[case]], said(result)


@pytest.mark.parametrize("case", chain.WARNINGS)
def test_what_may_be_meant_gets_a_warning_with_both_readings(tmp_path, case):
    result = judged(tmp_path, case)
    warned = [text.partition(":")[0] for text in result.warnings]
    assert (told(result, "kernels" in case), warned) == (["parity"], [chain.WARNINGS[case]])
    assert "That is healthy only if" in result.warnings[0]


def test_a_fault_that_others_can_cause_still_comes_before_rounding(tmp_path):
    assert told(judged(tmp_path, "seed-steps kernels='sampler'")) == ["mismatch", "same-noise: steps"]


def test_a_fault_comes_before_the_window_that_shows_it(tmp_path):
    options = {"toy": True, "steps": [0, 1]} | chain.options_of("seed-steps")
    dumps, _ = dump_loop(tmp_path, tapped=False, capture={"models": ("Toy",), "every": 2}, **options)
    assert told(paritycheck.compare(*dumps)) == ["mismatch", "same-noise: steps"]


def test_a_factor_on_the_loss_is_measured_in_one_run_and_named_between_two(tmp_path):
    """The clip bites in both runs, so the optimizer is given the same gradient."""
    first, second = (judged(tmp_path / case, f"clip {case}", epochs=1) for case in ("averaged-loss", "summed"))
    assert first.verdict == second.verdict == "parity" and "The clip bit in 1 of 1 update." in said(second)
    assert second.loss.updates[0].norm_before_clipping == pytest.approx(
        4 * first.loss.updates[0].norm_before_clipping, 0.02
    )
    result = paritycheck.compare(tmp_path / "averaged-loss" / "both", tmp_path / "summed" / "both")
    assert result.verdict == "mismatch" and "gradient 4.0 times too large from update 1" in said(result)


def numbers(case):
    """The weights after a run, and the state of the generator."""
    from tests.labs import loop

    options = {"toy": True, "steps": [0, 1]} | chain.options_of(case)
    loop.run("both", model := loop.build(loop.options(**options)), **options)
    return [tensor.detach().view(torch.uint8).tolist() for tensor in (*model.parameters(), torch.get_rng_state())]


@pytest.mark.parametrize(
    "case", ["kl-k3 scaler clip fused ckpt='blocks'", "kl where masters ema-cast ckpt='reentrant'", "lookahead probe"]
)
def test_the_observers_change_no_number_and_draw_none(tmp_path, case):
    watched, ignored = ({"models": (name,)} for name in ("Toy", "Nothing"))
    assert captured(tmp_path / "on", numbers, case, capture=watched) == captured(
        tmp_path / "off", numbers, case, capture=ignored | {"loss": False}
    )
    assert len(paritycheck.compare(tmp_path / "on").loss.updates) == 3


def nft(seeds):
    from tests.labs import nft

    draw = torch.randn

    def start(*shape, generator):
        if shape[1] != nft.DEFAULTS["tokens"] or seeds == "fresh":
            return draw(*shape, generator=generator)
        if seeds == "rounds":
            return draw(*shape, generator=generator.manual_seed(0))
        return draw(nft.PROMPTS, *shape[1:], generator=generator).repeat_interleave(nft.GROUP, 0)

    torch.randn = lambda *shape, **given: start(*shape, **given) if "generator" in given else draw(*shape, **given)
    nft.run()


@pytest.mark.parametrize("seeds", ["fresh", "rounds", "copies"])
def test_a_solver_without_noise_needs_fresh_starts(tmp_path, seeds):
    captured(tmp_path, nft, seeds)
    expected = ["parity"] if seeds == "fresh" else ["mismatch", f"same-noise: {seeds}"]
    assert told(result := paritycheck.compare(tmp_path)) == expected, said(result)


def with_autocast_inside(mode, **options):
    from tests.labs import forks, habits

    habits.Toy.forward, habits.CLIP = torch.autocast("cpu", torch.bfloat16)(habits.Toy.forward), 0.05
    return forks.loop(mode, **options)


def test_a_model_that_enters_autocast_itself_may_recompute_with_its_rounding(tmp_path):
    result = judged(tmp_path, "resumed ckpt='reentrant' kernels='any'", program=with_autocast_inside)
    assert told(result, inexact=True) == ["parity"], said(result)
