"""Sample trajectories with the sglang engine, once for each way of applying the LoRA: rollout.py WORK MODE..."""

import dataclasses
import os
import socket
import sys
from pathlib import Path

PROMPTS = ["a red cube", "a sign that says open"]
# Both prompts use a mode's seeds, so step 0 of two trajectories differs by its cond alone.
SEEDS = {"dynamic": [1, 2], "merge": [3], "off": [4]}
SAMPLING = {
    "negative_prompt": "",
    "height": 128,
    "width": 128,
    "num_inference_steps": 10,
    "guidance_scale": 4.5,
    "quality": "exact",
    "generator_device": "cpu",
    "save_output": False,
    "rollout": True,
    "rollout_sde_type": "sde",
    "rollout_noise_level": 0.7,
    "rollout_debug_mode": True,
    "rollout_return_denoising_env": True,
    "rollout_return_dit_trajectory": True,
}
ENVIRONMENT = {"TORCH_COMPILE_DISABLE": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main(work, modes):
    os.environ.update(ENVIRONMENT)
    import torch
    from sglang.multimodal_gen import DiffGenerator

    ports = {name: free_port() for name in ("port", "master_port", "scheduler_port")}
    with DiffGenerator.from_pretrained(
        model_path=str(work / "tiny-sd3-medium"), num_gpus=1, host="127.0.0.1", dit_precision="bf16", **ports
    ) as engine:
        for mode in modes:
            if mode != "off":
                engine.set_lora(mode, str(work / "lora" / "adapter_model.safetensors"), merge_mode=mode)
            results = [
                engine.generate(sampling_params_kwargs=dict(SAMPLING, prompt=prompt, seed=seed))
                for prompt in PROMPTS
                for seed in SEEDS[mode]
            ]
            torch.save([dataclasses.asdict(r.rollout_trajectory_data) for r in results], work / f"rollout-{mode}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
