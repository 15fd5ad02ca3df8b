"""What a recipe's keys must satisfy together. All of it is checked before anything starts."""

import os
import re
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from paritycheck.dump.engines import SGLANG
from paritycheck.errors import InputError
from paritycheck.families.registry import family_named
from paritycheck.paired.recipe.model import OMNI_PIPELINES, family_of_model, replay_of
from paritycheck.paired.recipe.schema import EngineSettings, Recipe
from paritycheck.paired.rewards import REWARDS


def check(recipe: Recipe) -> None:
    _check_model(recipe)
    if recipe.engine.name == SGLANG:
        _check_text_encoders(recipe)
    else:
        _check_omni(recipe)
    _check_steps(recipe)
    _check_batches(recipe)
    if recipe.rollout.reward not in REWARDS:
        _check_function("rollout.reward", recipe.rollout.reward, f", or one of {', '.join(REWARDS)}")
    for key, plugin in (("engine.plugin", recipe.engine.plugin), ("train.plugin", recipe.train.plugin)):
        if plugin:
            _check_function(key, plugin)


def _check_model(recipe: Recipe) -> None:
    if not recipe.model:
        return
    if recipe.random_dit:
        raise InputError("random_dit resizes the built-in model, and `model` names another. Remove one of them.")
    found = family_of_model(recipe.model, prefer=family_named(recipe.family))
    if found.name != recipe.family:
        raise InputError(f"{recipe.model} is a {found.name} model, not {recipe.family}. Set family={found.name}.")


def _check_text_encoders(recipe: Recipe) -> None:
    count = replay_of(recipe).text_encoders
    given = recipe.engine.text_encoder_precisions
    fix = f"--set engine.text_encoder_precisions={','.join(['fp32'] * count)}"
    if recipe.dtype == "fp32" and set(given) != {"fp32"}:
        raise InputError(f"an fp32 DiT cannot take the output of half-precision text encoders. Use {fix}.")
    if given and len(given) != count:
        raise InputError(
            f"engine.text_encoder_precisions has {len(given)} entries, and {recipe.family} has {count} text "
            f"encoders. Give one for each, as in {fix}."
        )


def _check_omni(recipe: Recipe) -> None:
    family, engine = family_named(recipe.family), recipe.engine
    if family.on(engine.name) is None or not OMNI_PIPELINES.keys() & set(replay_of(recipe).pipelines):
        raise InputError(
            f"the family {family.name} has no built-in run on {engine.name}. Use engine.name={SGLANG}, or capture "
            "your own run with `paritycheck dump -- COMMAND`."
        )
    for key in ("text_encoder_precisions", "tp_size", "ulysses_degree", "cfg_parallel", "model_id"):
        if getattr(engine, key) != getattr(EngineSettings(), key):
            raise InputError(f"engine.{key} is a setting of the run on {SGLANG}, not on {engine.name}. Remove it.")
    if recipe.lora.sync != "dynamic":
        raise InputError(f"{engine.name} does not merge an adapter that a request names. Use lora.sync=dynamic.")


def _check_steps(recipe: Recipe) -> None:
    rollout = recipe.rollout
    if max(rollout.sde_steps) >= rollout.steps or len(set(rollout.sde_steps)) < len(rollout.sde_steps):
        raise InputError(
            f"rollout.sde_steps is {list(rollout.sde_steps)}. List distinct steps from 0 to {rollout.steps - 1}, "
            "or raise rollout.steps."
        )
    if rollout.sde_type == "cps" and rollout.noise_level > 1:
        raise InputError("a CPS step's rollout.noise_level is at most 1. Lower it.")
    if recipe.engine.cfg_parallel and rollout.guidance_scale == 1:
        raise InputError("engine.cfg_parallel needs two CFG branches. Raise rollout.guidance_scale above 1.")


def _check_batches(recipe: Recipe) -> None:
    train, samples = recipe.train, recipe.rollout.samples
    # FSDP2's collectives hang unless every rank makes the same calls.
    if samples % (share := train.ranks * train.micro_batch * train.updates):
        raise InputError(
            f"{samples} samples a rollout do not divide among train.ranks x train.micro_batch x train.updates = "
            f"{share}. Use --set rollout.group_size={share}."
        )


def _check_function(key: str, name: str, alternatives: str = "") -> None:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise InputError(f"{key} is {name!r}. Write module:function{alternatives}.")
    # The module may import torch, so it is only looked for. The children run in this folder and import from it.
    package = re.split(r"[.:]", name)[0]
    if package not in sys.modules and not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise InputError(f"{key}: there is no module {package!r}. Put it in this folder or on PYTHONPATH.")
