"""Sample trajectories on sglang, through its DiffGenerator."""

import dataclasses
import logging
import os
import signal
import threading
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np

from paritycheck.errors import InputError
from paritycheck.paired.loopback import HOST, free_port, loopback_store
from paritycheck.paired.mailbox import Job, Trajectory
from paritycheck.paired.recipe.model import replay_of
from paritycheck.paired.recipe.schema import Recipe


class NoResultError(Exception):
    """sglang has logged why a request failed, and returned None."""


class SglangSampler:
    def __init__(self, recipe: Recipe, model: Path) -> None:
        self._store = loopback_store()
        self._generator = _start(recipe, model, self._store.port)
        workers = self._generator.local_scheduler_process
        threading.Thread(target=_end_with_workers, args=(workers,), daemon=True).start()

    def load_adapters(self, job: Job) -> None:
        lora = job.recipe.lora
        for dit, path in job.adapters.items():
            self._generator.set_lora(dit, path, target=dit, merge_mode=lora.sync, lora_alpha=lora.alpha)

    def sample(self, recipe: Recipe, prompt: str, seed: int) -> tuple[Trajectory, np.ndarray]:
        result = self._generator.generate(sampling_params_kwargs={**_sampling(recipe), "prompt": prompt, "seed": seed})
        if result is None:
            raise NoResultError
        if result.rollout_trajectory_data is None:
            raise InputError("sglang returned no rollout data. Check that it runs this model natively.")
        data = dataclasses.asdict(result.rollout_trajectory_data)
        path, given = data["dit_trajectory"], data["denoising_env"]
        positive, negative = (
            {"guidance": given["guidance"], **cond} if cond else {}
            for cond in (given["pos_cond_kwargs"], given["neg_cond_kwargs"])
        )
        trajectory = Trajectory(
            latents=path["latents"],
            guided_outputs=data["rollout_debug_tensors"]["rollout_model_outputs"],
            log_probs=data["rollout_log_probs"],
            timesteps=path["timesteps"],
            sigmas=path["sigmas"],
            positive=positive,
            negative=negative,
        )
        return trajectory, np.stack(result.frames)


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
