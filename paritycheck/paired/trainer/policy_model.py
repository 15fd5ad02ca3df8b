"""The policy: diffusers' DiT with a LoRA adapter under FSDP2, and its guided forward."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import msgspec
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from paritycheck.dump.engines import SGLANG
from paritycheck.families import Row, family_named
from paritycheck.hooks.capture.current import note
from paritycheck.paired.recipe.model import read_index, replay_of
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.precision import InputDtypePolicy, apply_fsdp2, autocast
from paritycheck.precision.wrap import gather_dtypes, plain_name


@dataclass(frozen=True)
class Dit:
    model: Any
    # The dtype in which the forward sees each parameter.
    dtypes: dict[str, torch.dtype]


def load_dit(recipe: Recipe, folder: Path, name: str, mesh: DeviceMesh) -> Dit:
    train, lora = recipe.train, recipe.lora
    # No torch_dtype, which would round the buffers too.
    dit = getattr(diffusers, read_index(folder)[name][1]).from_pretrained(folder / name)
    if train.gradient_checkpointing:
        dit.enable_gradient_checkpointing()
    init = "gaussian" if lora.init == "gaussian" else True
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, init_lora_weights=init, target_modules=list(lora.targets))
    model = get_peft_model(dit, config).train()
    family = family_named(recipe.family).on(recipe.engine.name)
    # In fp32 sglang's DiTs have diffusers' bits as they are.
    needed = recipe.dtype != "fp32" or recipe.engine.name != SGLANG
    if family and family.match_rounding and train.match_rounding and needed:
        family.match_rounding(dit)
        note("The trainer's DiT was changed to round as the engine's does; train.match_rounding=false undoes that.")
    if train.plugin:
        pkgutil.resolve_name(train.plugin)(model)
    dtypes = gather_dtypes(model, recipe.dtype, train.gather)
    apply_fsdp2(
        model, recipe.dtype, train.gather, mesh=mesh, master_dtype=train.master_dtype, reduce_dtype=train.reduce_dtype
    )
    return Dit(model, dtypes)


def adapter_weights(dit: Dit) -> dict[str, Tensor]:
    """The adapter as the forward sees it, under the names of a PEFT checkpoint. Every rank must call this."""
    return {
        "base_model.model." + plain_name(name).replace(".default.", "."): weight.full_tensor().to(
            "cpu", dit.dtypes[name]
        )
        for name, weight in dit.model.named_parameters()
        if ".lora_" in name
    }


def guided_output(recipe: Recipe, dit: Dit, positive: Sequence[Row], negative: Sequence[Row]) -> Tensor:
    """`negative` is empty where the engine ran no CFG."""
    if not negative:
        return _forward(recipe, dit, positive)
    if recipe.train.cfg == "joint":
        without, given = _forward(recipe, dit, [*negative, *positive]).chunk(2)
    else:
        given, without = _forward(recipe, dit, positive), _forward(recipe, dit, negative)
    return replay_of(recipe).guide(given, without, recipe.rollout.guidance_scale)


def _forward(recipe: Recipe, dit: Dit, rows: Sequence[Row]) -> Tensor:
    inputs = replay_of(recipe).inputs(rows)
    # Whatever the engine, rows hold the scheduler's timestep, which is in the unit that sglang's DiTs take.
    scales = family_named(recipe.family).input_scales

    def scaled(arguments: Any) -> dict[str, Any]:
        return {name: value / scales[name] if name in scales else value for name, value in arguments.items()}

    latents, cond, timestep = InputDtypePolicy(**msgspec.structs.asdict(recipe.policy)).apply(
        latents=scaled(inputs.latents), cond=scaled(inputs.cond), timestep=scaled(inputs.timestep), dtype=recipe.dtype
    )
    with autocast(rows[0].latent.device, recipe.dtype, enabled=recipe.autocast):
        return dit.model(**latents, **cond, **timestep, **scaled(inputs.other), return_dict=False)[0]
