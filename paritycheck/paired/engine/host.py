"""The process that owns sglang's DiffGenerator: `python -m paritycheck.paired.engine.host MAILBOX`."""

import dataclasses
import itertools
import logging
import math
import os
import signal
import sys
import threading
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np

from paritycheck.errors import InputError
from paritycheck.paired.children import end_with_parent
from paritycheck.paired.loopback import HOST, free_port, loopback_store
from paritycheck.paired.mailbox import READY, START, EngineStart, Job, post, receive
from paritycheck.paired.model import dit_names, replay_of
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.paired.rewards import reward_named


class NoResultError(Exception):
    """sglang has logged why a request failed, and returned None."""


def main(mailbox: Path) -> None:
    end_with_parent(mailbox)
    start = receive(mailbox / START, EngineStart)
    reward_named(start.recipe.rollout.reward)
    model = _place_model(start, mailbox)
    post(mailbox / "model", str(model))
    store = loopback_store()
    generator = _start(start.recipe, model, store.port)
    threading.Thread(target=_end_with_workers, args=(generator.local_scheduler_process,), daemon=True).start()
    post(mailbox / READY, True)
    for number in itertools.count():
        job = receive(mailbox / f"job-{number}", Job)
        post(mailbox / f"done-{number}", _roll_out(generator, job))


def _place_model(start: EngineStart, mailbox: Path) -> Path:
    """sglang chooses a model's configuration by its folder's name, so every model gets its family's name."""
    import torch

    replay = replay_of(start.recipe)
    source = Path(start.source) if start.source else mailbox / "random"
    if not start.source:
        torch.manual_seed(0)
        replay.build(source, start.recipe.random_dit)
    link = mailbox / replay.model_ids[min(len(dit_names(source)), len(replay.model_ids)) - 1]
    link.symlink_to(source)
    return link


def _start(recipe: Recipe, model: Path, store_port: int) -> Any:
    from sglang.multimodal_gen import DiffGenerator
    from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks
    from sglang.multimodal_gen.runtime.server_args import ServerArgs

    engine = recipe.engine
    hub_name = "" if os.path.isabs(recipe.model) else recipe.model.rpartition("/")[2]
    arguments = {
        "model_path": str(model),
        "model_id": engine.model_id or hub_name or model.name,
        # The default, "auto", falls back to diffusers with only a warning.
        "backend": "sglang",
        "dit_precision": recipe.dtype,
        "num_gpus": engine.workers,
        "tp_size": engine.tp_size,
        "ulysses_degree": engine.ulysses_degree,
        "enable_cfg_parallel": engine.cfg_parallel,
        "output_path": str(model.with_name("outputs")),
    }
    if engine.text_encoder_precisions:
        arguments["text_encoder_precisions"] = engine.text_encoder_precisions
    network = {"host": HOST, "port": free_port(), "scheduler_port": free_port(), "master_port": free_port()}
    apply_plugin_hooks()
    server_args = ServerArgs.from_kwargs(**{**arguments, **engine.args, **network})
    if type(server_args.pipeline_config).__name__.startswith("Diffusers"):
        raise InputError("sglang fell back to diffusers, which is not the engine under test. Set engine.model_id.")
    # The workers join this process's store instead of opening one. sglang would pass over a port that is in use.
    server_args.master_port = store_port
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    return DiffGenerator.from_server_args(server_args)


def _end_with_workers(workers: list[Any]) -> None:
    """A request to a dead worker would wait for ever."""
    ended = wait([worker.sentinel for worker in workers])
    worker = next(worker for worker in workers if worker.sentinel in ended)
    worker.join()
    if worker.exitcode < 0:
        logging.getLogger(__name__).error("A worker was killed by %s", signal.Signals(-worker.exitcode).name)
    os._exit(1)


def _sampling(recipe: Recipe) -> dict[str, Any]:
    from sglang.multimodal_gen.configs.sample.sampling_params import QUALITY_LEVELS
    from sglang.multimodal_gen.runtime.platforms import current_platform

    rollout = recipe.rollout
    return {
        "negative_prompt": rollout.negative_prompt,
        "height": rollout.height,
        "width": rollout.width,
        "num_frames": rollout.frames,
        "num_inference_steps": rollout.steps,
        **dict.fromkeys(replay_of(recipe).guidance_arguments, rollout.guidance_scale),
        # The one level that fuses no operators. 0.5.21 calls it "lossless", and later releases "exact".
        "quality": QUALITY_LEVELS[0],
        "generator_device": current_platform.device_type,
        "save_output": False,
        "rollout": True,
        "rollout_sde_type": rollout.sde_type,
        "rollout_noise_level": rollout.noise_level,
        "rollout_sde_step_indices": list(rollout.sde_steps),
        "rollout_log_prob_no_const": rollout.sde_type == "cps",
        "rollout_debug_mode": True,
        "rollout_return_denoising_env": True,
        "rollout_return_dit_trajectory": True,
        **rollout.args,
    }


def _roll_out(generator: Any, job: Job) -> list[float]:
    import torch

    recipe, rollout = job.recipe, job.recipe.rollout
    for dit, path in job.adapters.items():
        generator.set_lora(dit, path, target=dit, merge_mode=recipe.lora.sync, lora_alpha=recipe.lora.alpha)
    reward = reward_named(rollout.reward)
    prompts = [prompt for prompt in rollout.prompts for _ in range(rollout.group_size)]
    seeds = np.random.SeedSequence([recipe.seed, job.index]).generate_state(len(prompts)).tolist()
    samples = []
    # One output a request: in a batch the engine broadcasts cond, and a trainer's fp32 bits then differ.
    for prompt, seed in zip(prompts, seeds, strict=True):
        result = generator.generate(sampling_params_kwargs={**_sampling(recipe), "prompt": prompt, "seed": seed})
        if result is None:
            raise NoResultError
        if result.rollout_trajectory_data is None:
            raise InputError("sglang returned no rollout data. Check that it runs this model natively.")
        score = float(reward(np.stack(result.frames), prompt))
        if not math.isfinite(score):
            raise InputError(f"The reward {rollout.reward} returned {score} for {prompt!r}. Return a finite number.")
        samples.append({**dataclasses.asdict(result.rollout_trajectory_data), "reward": score})
    torch.save(samples, job.out)
    return [sample["reward"] for sample in samples]


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception:
        # An ordinary exit would wait for the workers.
        logging.getLogger(__name__).exception("The engine's host failed")
        os._exit(1)
