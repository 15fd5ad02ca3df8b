"""The rows that keep tokens, and the weights that a dump stores."""

import json
import random
from unittest import mock

import pytest
import torch

from paritycheck import attach, compare, detach, tap
from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.reader import open_dump
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture.sample import MOST_LATENTS
from paritycheck.hooks.install import start
from tests.hooks.support import Toy, events, sd3, sd3_inputs, sites, toy_inputs, weights

STEPS, SAMPLES = 6, 16


def _sampled_rows(out, grad):
    """The timestep of each row that has tokens or values at every site, by its key."""
    return {
        key: float(call.site(row, "input.timestep").load()[0])
        for call in events(out)
        if call.record.grad == grad
        for row, key in enumerate(row_keys(call.sketches))
        if all(call.site(row, site).kept or call.site(row, site).has_tokens for site in sites(call))
    }


def _run(folders, seed, steps, values="sample", **options):
    torch.manual_seed(seed)
    engine, trainer = Toy(), Toy()
    trainer.load_state_dict(engine.state_dict())
    latents = torch.randn(STEPS, SAMPLES, 32, 16)
    attach(engine, folders[0], side="rollout", values=values, **options)
    with torch.no_grad():
        for batch in torch.arange(SAMPLES).split(4):
            for step in range(STEPS):
                engine(latents[step, batch], torch.full((4,), float(STEPS - step)))
    if folders[0] != folders[1]:
        detach()
    attach(trainer, folders[1], side="train", values=values, **options)
    rows = [(step, sample) for step in steps for sample in range(SAMPLES)]
    random.Random(seed).shuffle(rows)
    for batch in torch.tensor(rows).split(3):
        trainer(latents[batch[:, 0], batch[:, 1]].bfloat16().float(), (STEPS - batch[:, 0]).float())
    detach()


@pytest.mark.parametrize("seed", range(3))
def test_two_sides_keep_the_same_rows_of_whichever_steps_are_trained(out, seed):
    steps = random.Random(seed).sample(range(STEPS), 2)
    _run((out / "rollout", out / "train"), seed, steps)
    sampled, trained = _sampled_rows(out / "rollout", grad=False), _sampled_rows(out / "train", grad=True)
    assert len(sampled) == 4 * STEPS and len(trained) == 8 and trained.items() <= sampled.items()
    for side in ("rollout", "train"):
        call = events(out / side)[0]
        assert all(call.folder.stored(weight).kept for weight in weights(call).values())
        assert all(each.site(0, "output").kept for each in events(out / side))
        assert not call.folder.notes


def test_a_default_dump_has_tokens_and_no_base_weights(out):
    _run((out, out), 0, range(STEPS), values="boundary")
    assert _sampled_rows(out, grad=True) == _sampled_rows(out, grad=False) != {}
    assert not any(call.folder.stored(weight).kept for call in events(out) for weight in weights(call).values())
    assert all(site.distance > 0 for site in compare(out).sites if site.bit_exact < site.compared)


def test_two_processes_store_the_weights_once(out):
    model, inputs = Toy(), toy_inputs()
    for side in ("rollout", "train"):
        start(Settings(str(out), values="sample"), discover=False).watch(model).side = side
        model(*inputs)
        detach()
    calls = [folder.events[0] for folder in open_dump(out).folders]
    assert len(calls) == 2 and all(call.folder.stored(one).kept for call in calls for one in weights(call).values())
    assert len([*out.rglob("weight-*")]) == len({one.digest for one in weights(calls[0]).values()})


def test_lora_is_sampled_again_after_a_sync_and_the_config_builds_the_model(out):
    model = sd3()
    attach(model, out, side="rollout", values="sample")
    with torch.no_grad():
        for version in range(3):
            model(**sd3_inputs(seed=version))
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.data += 0.1
    calls = events(out)
    assert [call.site(0, "transformer_blocks.0.attn.to_q").has_tokens for call in calls] == [True, True, False]
    assert all(calls[1].folder.stored(weight).kept for weight in weights(calls[1]).values())
    rebuilt = type(model.get_base_model())(**json.loads(calls[0].layout.config))
    assert rebuilt.config.joint_attention_dim == 12 and len(rebuilt.transformer_blocks) == 2


@pytest.mark.parametrize("seed", range(5))
def test_with_room_for_one_latent_both_sides_keep_one_whose_step_drew_noise(out, seed):
    torch.manual_seed(seed)
    model, latents, noisy = Toy(), torch.randn(3, STEPS, 1, 32, 16), (2, 3)
    for side, steps in (("rollout", range(STEPS)), ("train", noisy)):
        with mock.patch.dict(MOST_LATENTS, boundary=1), torch.set_grad_enabled(side == "train"):
            attach(model, out / side, side=side)
            for trajectory in latents:
                for step in steps:
                    model(trajectory[step], torch.tensor([float(step)]))
                    tap("std", torch.tensor([float(step in noisy)]))
            detach()
    sampled = _sampled_rows(out / "rollout", grad=False)
    assert len(sampled) == 1 and sampled == _sampled_rows(out / "train", grad=True)
