"""Sample trajectories on vLLM-Omni, whose one worker runs inside this process."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from paritycheck.paired.loopback import free_port
from paritycheck.paired.mailbox import Job, Trajectory
from paritycheck.paired.recipe.schema import Recipe

# Without an address of its own, vLLM opens a socket toward a public one to learn it.
OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CPU = "paritycheck.paired.engine.omni_cpu"


def cpu_platform() -> str:
    return f"{_CPU}.Platform"


def prepare_process(folder: Path) -> int:
    """Before vLLM-Omni is imported: keep it off the network, and let it run without a GPU. Returns its master port."""
    import torch
    import torch.distributed as dist

    os.environ.update(OFFLINE, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
        # An entry point that only this process can see: one installed with paritycheck would reach every engine.
        package = folder / "plugins" / "paritycheck_cpu-0.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Name: paritycheck-cpu\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[vllm_omni.platform_plugins]\ncpu = {__name__}:cpu_platform\n")
        sys.path.append(str(package.parent))
    # The worker joins this group. One of its own would listen on every interface, as does its probe for a free port.
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    from vllm_omni.diffusion import data

    data.is_port_available = lambda port: True
    return free_port()


class OmniSampler:
    def __init__(self, recipe: Recipe, model: Path) -> None:
        port = prepare_process(model.parent)
        from vllm_omni.entrypoints.omni import Omni

        arguments = {"model": str(model), "dtype": _DTYPES[recipe.dtype], "enforce_eager": True, **recipe.engine.args}
        pipeline = {"pipeline_class": "paritycheck.paired.engine.omni_pipeline.sampling_pipeline"}
        self._engine = Omni(**{**arguments, "master_port": port, "custom_pipeline_args": pipeline})
        self._folder = model.parent
        self._adapters: list[Any] = []

    def load_adapters(self, job: Job) -> None:
        """A request names one PEFT checkpoint for all DiTs. The engine caches it by its number."""
        from safetensors.torch import load_file, save_file
        from vllm.lora.request import LoRARequest

        number, lora = len(self._adapters) + 1, job.recipe.lora
        folder = self._folder / f"adapter-{number}"
        folder.mkdir()
        weights = {
            name.replace("base_model.model.", f"base_model.model.{dit}.", 1): weight
            for dit, path in job.adapters.items()
            for name, weight in load_file(path).items()
        }
        save_file(weights, folder / "adapter_model.safetensors")
        config = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": lora.targets}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        self._adapters.append(LoRARequest(folder.name, number, str(folder)))

    def sample(self, recipe: Recipe, prompt: str, seed: int) -> tuple[Trajectory, np.ndarray]:
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        rollout = recipe.rollout
        step = {"sde_steps": rollout.sde_steps, "sde_type": rollout.sde_type, "noise_level": rollout.noise_level}
        arguments = {
            "height": rollout.height,
            "width": rollout.width,
            "num_frames": rollout.frames,
            "num_inference_steps": rollout.steps,
            # Qwen-Image reads the second.
            "guidance_scale": rollout.guidance_scale,
            "true_cfg_scale": rollout.guidance_scale,
            "lora_request": self._adapters[-1],
            "seed": seed,
            **rollout.args,
            "extra_args": {**rollout.args.get("extra_args", {}), "step": step},
        }
        prompts = {"prompt": prompt, "negative_prompt": rollout.negative_prompt}
        (result,) = self._engine.generate(prompts, [OmniDiffusionSamplingParams(**arguments)], use_tqdm=False)
        if result.trajectory_latents is None:
            raise RuntimeError(f"vLLM-Omni returned no trajectory: {result.error}")
        frames = np.asarray(result.images)
        frames = frames if frames.dtype == np.uint8 else (frames * 255).round().astype(np.uint8)
        return result.trajectory_latents, frames.reshape(-1, *frames.shape[-3:])
