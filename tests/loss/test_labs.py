"""Faults past the DiT in the labs' SD3 loops, with no tap on either side, and a loop of DiffusionNFT's shape."""

import pytest

import paritycheck
from tests.labs.forks import captured, dump_loop, dump_pair
from tests.loss.test_ratio import causes, said


@pytest.mark.parametrize(
    ("fault", "expected"), [("clean", []), ("old-logprob-shuffled", ["old-log-prob"]), ("noise-level", ["schedule"])]
)
def test_an_engine_and_a_trainer_in_bf16(tmp_path, fault, expected):
    result = paritycheck.compare(*dump_pair(tmp_path, fault, tapped=False)[0])
    assert (result.verdict, causes(result)) == ("mismatch" if expected else "parity", expected), said(result)
    assert result.loss.ratio.judged == 20 and not result.warnings


def test_a_latent_that_is_rounded_after_it_was_scored_shows_in_the_real_ratio(tmp_path):
    result = paritycheck.compare(*dump_pair(tmp_path, "next-rounded-loop", tapped=False)[0])
    assert (result.verdict, causes(result)) == ("mismatch", ["rounded-after-scoring"])
    assert result.loss.ratio.clipfrac > 0.1


def test_a_log_prob_that_is_nan(tmp_path):
    result = paritycheck.compare(*dump_loop(tmp_path, tapped=False, fault="lp_nan")[0])
    assert causes(result) == ["log-prob", "gradient"]


def nft(scale):
    """One adapter samples and is the old policy, another is trained, and the base model is the reference."""
    import torch

    from tests.labs import loop

    options = loop.options()
    model = loop.build(options)
    model.add_adapter("old", model.peft_config["default"])
    optimizer = torch.optim.AdamW([weight for name, weight in model.named_parameters() if ".default." in name])
    model.set_adapter("old")
    data = loop.sample(model, options, 0)
    for sigma in loop.sigmas(options)[1:-1]:
        noise = torch.randn_like(clean := data["x"][:, -1])
        inputs = (1 - sigma) * clean + sigma * noise, (sigma * 1000).repeat(options.B), data["c"], data["p"]
        model.set_adapter("old")
        with torch.no_grad():
            old = loop.predict(model, options, *inputs)
        model.set_adapter("default")
        new = loop.predict(model, options, *inputs)
        with torch.no_grad(), model.disable_adapter():
            reference = loop.predict(model, options, *inputs)
        model.set_adapter("default")
        loss = (0.5 * (old + new) - (noise - clean)).square().mean() + 0.1 * (new - reference).square().mean()
        (scale * loss).backward()
    optimizer.step()


def test_nft_passes_and_two_of_its_runs_are_compared(tmp_path):
    for name, scale in (("first", 1), ("again", 1), ("summed", 3)):
        captured(tmp_path / name, nft, scale)
    alone = paritycheck.compare(tmp_path / "first")
    assert alone.verdict == "parity" and alone.nft.policy_rows == alone.nft.old_rows == alone.nft.reference_rows
    assert paritycheck.compare(tmp_path / "first", tmp_path / "again").verdict == "parity"
    assert "gradient 3.0 times too large" in said(paritycheck.compare(tmp_path / "first", tmp_path / "summed"))
