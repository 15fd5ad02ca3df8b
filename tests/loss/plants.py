"""Faults past the DiT, for the built-in run's `train.plugin`."""

import inspect

from paritycheck.paired.trainer import grpo, updates


def _untap():
    updates.sde_step_with_logprob = inspect.unwrap(updates.sde_step_with_logprob)


def untapped(model):
    _untap()


def shuffled(model):
    _untap()
    clipped_loss = grpo.clipped_loss
    grpo.clipped_loss = lambda new, old, *rest: clipped_loss(new, old.roll(1), *rest)


def noise_level(model):
    step = inspect.unwrap(updates.sde_step_with_logprob)
    updates.sde_step_with_logprob = lambda **given: step(**given | {"noise_level": 0.8})


def detached(model):
    layer = model.get_base_model().transformer_blocks[1].attn.to_v
    layer.register_forward_hook(lambda module, arguments, output: output.detach())
