"""A user who does what a fix says, to the side that it names and with the values that it gives.

Each step is a pattern in the fix's words, and what is then done to a lab that still has its fault.
"""

import re

import torch
from peft import inject_adapter_in_model

from tests.comparator.lab import Side

STEPS = {}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SIDE = "(trainer|rollout)"


def follow(lab, finding):
    steps = [(step, found) for words, step in STEPS.items() if (found := re.search(words, finding.fix))]
    assert steps, f"Nothing is known to follow from: {finding.fix}"
    for step, found in steps:
        for site in finding.sites:
            step(lab, site, *found.groups())


def on(words):
    return lambda step: STEPS.setdefault(words, step)


def side_named(lab, who):
    return lab.train if who == "trainer" else lab.rollout


def copy_weights(lab, path, source, target):
    theirs = dict(source.module(path).named_parameters())
    for name, weight in target.module(path).named_parameters():
        weight.data = theirs[name].data.clone()


# Inputs


@on(r"Pass (\w+) to the trainer's DiT in (\w+),")
def pass_in_dtype(lab, site, name, dtype):
    lab.train.edits[name] = lambda value: value.to(DTYPES[dtype])


@on(rf"Remove the cast of (\w+) on its way to the {SIDE}'s DiT")
def remove_cast(lab, site, name, who):
    del side_named(lab, who).edits[name]


@on(r"Pass the trainer's DiT the same (\w+) that the rollout's DiT got")
@on(r"Give the trainer's DiT the prompt's embedding with the length()")
@on(r"Give the trainer the rollout's own (timestep)s")
@on(r"Give each latent the (timestep) of its own step")
@on(r"lay out the (?:tokens|latent) in the rollout's order()")
def pass_the_same(lab, site, name):
    name = name or site.removeprefix("input.")
    assert site == f"input.{name}"
    lab.train.edits[name] = lab.rollout.edits.get(name, lambda value: value)


@on(r"Keep each sample's latents, timestep and prompt together")
@on(r"that the latents are passed on unchanged")
def train_what_was_sampled(lab, site):
    lab.trained = lambda rows: rows


# The model


@on(r"Run the trainer's DiT under torch.autocast with dtype=torch.(\w+)")
def use_autocast(lab, site, dtype):
    lab.train.autocast, lab.train.dtype = True, getattr(torch, dtype)


@on(r"Compute this module in one dtype on both sides")
@on(r"Use one implementation of this module on both sides")
def use_the_librarys_forward(lab, site):
    for side in (lab.train, lab.rollout):
        vars(side.module(site)).pop("forward", None)


@on(r"Compare the two implementations of (\S+), and any hooks on it")
def remove_hooks(lab, site, path):
    for module in (module for side in (lab.train, lab.rollout) for module in side.module(path).modules()):
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()


@on(rf"Turn off whatever reuses or skips blocks in the {SIDE}")
def run_every_block(lab, site, who):
    del side_named(lab, who).module(site).forward


@on(r"Clear whatever keeps a copy of these weights")
def drop_copies(lab, site):
    for module in (module for side in (lab.train, lab.rollout) for module in side.module(site).modules()):
        vars(module).pop("forward", None)


@on(r"Set eps to (\S+) in the trainer's module")
def set_eps(lab, site, eps):
    lab.train.module(site).eps = float(eps)


@on(rf"Call eval\(\) on the {SIDE}'s model")
def stop_dropping(lab, site, who):
    side_named(lab, who).model.eval()


@on(r"Call the trainer's DiT with a batch of (\d+).* use (both branches in one call|a call for each branch)")
def set_batch(lab, site, rows, branches):
    lab.train.joint = branches.startswith("both")
    lab.train.batch = int(rows) // (1 + lab.train.joint)


# Weights and adapters


@on(r"Give the trainer's forward this parameter in (\w+),")
def hold_in_dtype(lab, site, dtype):
    lab.train.module(site).to(DTYPES[dtype])


@on(rf"Load or send this parameter to the {SIDE} with no cast")
def load_uncast(lab, site, who):
    copy_weights(lab, site, lab.rollout if who == "trainer" else lab.train, side_named(lab, who))


@on(r"check that the sync reaches the \w+ of this module")
@on(r"Check the mapping from names to tensors")
@on(r"Send A and B as they are")
@on(r"Check how the loader or the sync lays this tensor out")
def send_weights(lab, site):
    copy_weights(lab, site, lab.train, lab.rollout)


@on(r"The weight sync did not reach this tensor")
def sync_it_too(lab, site):
    sync = lab.sync
    lab.sync = lambda: (sync(), send_weights(lab, site))


@on(rf"Set the adapter's scale, .* to (\S+) in the {SIDE}")
def set_scale(lab, site, scale, who):
    side_named(lab, who).module(site).scaling["default"] = float(scale)


@on(r"Load the adapter into the rollout's model")
@on(r"Keep the adapter unmerged in the rollout")
def load_adapter(lab, site):
    if not hasattr(lab.rollout.module(site), "lora_A"):
        config = lab.train.model.peft_config["default"]
        vars(lab.rollout.dit).pop("peft_config", None)
        inject_adapter_in_model(config, lab.rollout.dit)
        lab.rollout.model.load_state_dict(lab.train.model.state_dict())
    lab.rollout.module(site).merged_adapters.clear()
    send_weights(lab, site)


# The step


@on(r"Compute the trainer's guided output as (.+) in (\w+), with g = (\S+),")
def guide_by(lab, site, formula, dtype, scale):
    lab.train.branches = ("pos", "neg")
    lab.train.guide = lambda pos, neg: eval(
        formula, {"pos": pos.to(DTYPES[dtype]), "neg": neg.to(DTYPES[dtype]), "g": float(scale)}
    )


@on(r"Run both branches of classifier-free guidance in the trainer")
def run_both_branches(lab, site):
    lab.train.branches = Side.branches


@on(r"Give the trainer's step the rollout's own sigmas")
def use_its_sigmas(lab, site):
    lab.train.sigmas = lab.rollout.sigmas


@on(r"Set noise_level to (\S+) in the trainer's step")
def set_noise_level(lab, site, level):
    lab.train.noise_level = float(level)


@on(r"Give the trainer's step the rollout's formula: Flow-SDE")
@on(r"Compute the mean in fp32, outside autocast, with the rollout's formula")
@on(r"Score the next latent with one formula on both sides")
def use_its_formula(lab, site):
    lab.train.variant = lab.rollout.variant


@on(r"Give the trainer's step the very next latent that the rollout went on from")
def score_what_was_stored(lab, site):
    lab.train.scored = lambda latent: latent
