"""The causes `skipped` and `token-order`, on a small DiT with two streams of tokens."""

import copy

import pytest
import torch
from torch import nn

import paritycheck
from tests.labs.forks import dump_pair

STEPS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.proj = nn.Tanh(), nn.Linear(8, 8)

    def join(self, image, text):
        return torch.cat([image, text], 1)

    def forward(self, image, text):
        return image + self.proj(self.mix(self.join(image, text)).mean(1, keepdim=True))


class Dit(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Sequential(nn.Tanh(), nn.Linear(8, 8))
        self.blocks, self.out = nn.ModuleList(Block() for _ in range(3)), nn.Linear(8, 8)

    def text(self, cond):
        return self.words(cond)

    def chosen(self, step):
        return self.blocks

    def forward(self, hidden_states, encoder_hidden_states, timestep):
        text = self.text(encoder_hidden_states)
        for block in self.chosen(STEPS - int(timestep)):
            hidden_states = block(hidden_states, text)
        return self.out(hidden_states)


@pytest.fixture
def judge(tmp_path):
    def run(plant, values="all", cond=lambda tokens: tokens, trained=range(STEPS)):
        torch.manual_seed(0)
        train, text, latents = Dit(), torch.randn(1, 5, 8), torch.randn(STEPS, 1, 40, 8)
        rollout = copy.deepcopy(train)
        plant(rollout)
        paritycheck.attach(rollout, tmp_path / "dump", side="rollout", values=values)
        paritycheck.attach(train, tmp_path / "dump", side="train", values=values)
        for model, given in ((rollout, cond(text)), (train, text)):
            with torch.set_grad_enabled(model is train):
                for step in trained if model is train else range(STEPS):
                    model(latents[step], given, torch.tensor([float(STEPS - step)]))
        return paritycheck.compare(paritycheck.detach())

    yield run
    paritycheck.detach()


def found(result):
    return [(finding.cause, finding.site, finding.confidence) for finding in result.findings]


def skip_odd_steps(dit):
    dit.chosen = lambda step: dit.blocks[:1] if step % 2 else dit.blocks


def reuse_text(dit):
    kept = []
    dit.text = lambda cond: (kept or kept.append(dit.words(cond)) or kept)[0]


def test_a_clean_run_and_an_exact_cache_have_parity(judge):
    assert judge(reuse_text).verdict == "parity"


@pytest.mark.parametrize("values", ["all", "boundary"])
def test_blocks_left_out_at_some_steps(judge, values):
    result = judge(skip_odd_steps, values)
    assert found(result) == [("skipped", "blocks.1", "confirmed")]
    assert (
        result.findings[0].summary == "The rollout did not run blocks.1, blocks.2 at steps 1, 3, and the trainer did."
    )
    assert "The rollout did run them at steps 0, 2." in result.findings[0].evidence


def test_all_blocks_left_out_at_some_steps(judge):
    result = judge(lambda dit: setattr(dit, "chosen", lambda step: [] if step % 2 else dit.blocks))
    assert found(result) == [("skipped", "blocks.0", "confirmed")]


def test_a_block_that_reuses_its_residual(judge):
    def plant(dit):
        block, residuals = dit.blocks[1], []

        def forward(image, text):
            residuals.append(residuals[-1] if len(residuals) % 2 else Block.forward(block, image, text) - image)
            return image + residuals[-1]

        block.forward = forward

    first = judge(plant).findings[0]
    assert (first.cause, first.site, first.confidence) == ("skipped", "blocks.1", "confirmed")
    assert "blocks.1.mix, blocks.1.proj at steps 1, 3" in first.summary


def test_a_block_that_never_runs(judge):
    result = judge(lambda dit: setattr(dit, "chosen", lambda step: dit.blocks[:2]))
    assert found(result) == [("skipped", "blocks.2", "likely")]


def test_a_skip_comes_before_the_rounding_in_front_of_it(judge):
    def plant(dit):
        skip_odd_steps(dit)
        round_otherwise(dit.words[1])

    assert [finding.cause for finding in judge(plant).findings] == ["skipped", "kernel"]


def round_otherwise(module):
    module.register_forward_hook(lambda module, args, output: output * (1 + 2**-22))


def causes(result):
    return {finding.cause for finding in result.findings}


@pytest.mark.parametrize("trained", [range(STEPS), [STEPS - 1]], ids=["every step", "not the step that ran it"])
def test_an_exact_cache_of_what_rounds_differently_is_no_skip(judge, trained):
    def plant(dit):
        reuse_text(dit)
        round_otherwise(dit.words[1])

    assert causes(judge(plant, trained=trained)) == {"kernel"}


def test_an_exact_cache_of_an_input_that_differs_is_no_skip(judge):
    assert "skipped" not in causes(judge(reuse_text, cond=lambda tokens: tokens * (1 + 2**-20)))


def test_an_exact_cache_that_calls_the_parts_of_a_container_is_no_skip(judge):
    def plant(dit):
        kept = []
        dit.text = lambda cond: (kept or kept.append(dit.words[1](cond.tanh())) or kept)[0]
        round_otherwise(dit.out)

    assert causes(judge(plant)) == {"kernel"}


def test_an_exact_cache_is_not_blamed_for_another_fault(judge):
    def plant(dit):
        reuse_text(dit)
        dit.out.register_forward_pre_hook(lambda module, args: (args[0] * 1.5,))

    assert {finding.cause for finding in judge(plant).findings} == {"unknown"}


@pytest.mark.parametrize(
    ("join", "confidence", "words"),
    [
        (lambda image, text: torch.cat([text, image], 1), "confirmed", "first 40 of 45 come last in the rollout"),
        (lambda image, text: torch.cat([text, image], 1) * (1 + 2**-22), "likely", "to within rounding"),
        (lambda image, text: torch.cat([image, text], 1).flip(1), "confirmed", "in another order"),
    ],
)
def test_streams_joined_in_another_order(judge, join, confidence, words):
    result = judge(lambda dit: setattr(dit.blocks[1], "join", join))
    assert found(result)[0] == ("token-order", "blocks.1", confidence)
    assert words in result.findings[0].summary


def test_other_tokens_are_not_another_order(judge):
    result = judge(lambda dit: setattr(dit.blocks[1], "join", lambda image, text: torch.cat([-text, image], 1)))
    assert found(result) == [("unknown", "blocks.1", "likely")]


def test_cond_in_another_order(judge):
    result = judge(lambda dit: None, cond=lambda tokens: tokens.roll(2, 1))
    assert found(result)[0] == ("token-order", "input.encoder_hidden_states", "confirmed")


def test_a_block_cache_in_sd3(tmp_path):
    dumps, _ = dump_pair(tmp_path, "block-cache")
    assert found(paritycheck.compare(*dumps)) == [("skipped", "transformer_blocks.1", "confirmed")]
