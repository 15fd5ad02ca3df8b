"""`--values sample`."""

import json
import random

import pytest
import torch

from paritycheck import attach, compare, detach
from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.reader import open_dump
from paritycheck.dump.sample import prune_sample
from tests.hooks.support import Toy, events, sd3, sd3_inputs, sites, weights

STEPS, SAMPLES = 6, 16


def _whole_rows(out, grad):
    """The timestep of each row that has every value, by its key."""
    return {
        key: float(call.site(row, "input.timestep").load()[0])
        for call in events(out)
        if call.record.grad == grad
        for row, key in enumerate(row_keys(call.sketches))
        if all(call.site(row, site).kept for site in sites(call))
    }


def _size(out):
    return sum(file.stat().st_size for file in out.rglob("*.safetensors"))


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
    sampled, trained = _whole_rows(out / "rollout", grad=False), _whole_rows(out / "train", grad=True)
    assert len(sampled) == 3 * STEPS and len(trained) == 6 and trained.items() <= sampled.items()
    for side in ("rollout", "train"):
        call = events(out / side)[0]
        assert all(call.folder.stored(weight).kept for weight in weights(call).values())
        assert all(each.site(0, "output").kept for each in events(out / side))
        assert not call.folder.notes


def test_a_dump_with_both_sides_is_cut_to_a_few_rows_from_early_and_late_steps(out):
    _run((out / "all",) * 2, 0, range(STEPS), values="all")
    _run((out / "sample",) * 2, 0, range(STEPS))
    before = compare(out / "sample")
    prune_sample(open_dump(out / "sample"))
    rows = _whole_rows(out / "sample", grad=True)
    assert rows == _whole_rows(out / "sample", grad=False) and len(rows) == 4 and {1, STEPS} <= {*rows.values()}
    assert _size(out / "sample") < _size(out / "all") / 2
    assert compare(out / "sample").tensors == before.tensors


def test_a_dump_of_one_side_is_not_cut(out):
    _run((out / "rollout", out / "train"), 0, [2])
    for side in ("rollout", "train"):
        before = _size(out / side)
        prune_sample(open_dump(out / side))
        assert _size(out / side) == before


def test_lora_is_sampled_again_after_a_sync_and_the_config_builds_the_model(out):
    model = sd3()
    attach(model, out, side="rollout", values="sample")
    with torch.no_grad():
        for version in range(3):
            model(**sd3_inputs(seed=version))
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.data += 0.1
    calls = events(out)
    assert [call.site(0, "transformer_blocks.0.attn.to_q").kept for call in calls] == [True, True, False]
    assert all(calls[1].folder.stored(weight).kept for weight in weights(calls[1]).values())
    rebuilt = type(model.get_base_model())(**json.loads(calls[0].layout.config))
    assert rebuilt.config.joint_attention_dim == 12 and len(rebuilt.transformer_blocks) == 2
