"""One of vLLM-Omni's workers, without its executor, which needs CUDA streams: workers.py FOLDER RANK PARALLEL_JSON."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from paritycheck.paired.engine.omni_sampler import prepare_process

folder, rank, degrees = Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
name, size = "-".join(degrees) or "whole", 2 if degrees else 1
port = prepare_process(folder / f"{name}-{rank}")
dist.destroy_process_group()
dist.init_process_group("gloo", init_method=f"file://{folder}/{name}.store", rank=rank, world_size=size)

from vllm.lora.request import LoRARequest  # noqa: E402
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig  # noqa: E402
from vllm_omni.diffusion.request import OmniDiffusionRequest  # noqa: E402
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker  # noqa: E402
from vllm_omni.inputs.data import OmniDiffusionSamplingParams  # noqa: E402

parallel = DiffusionParallelConfig(**degrees)
config = OmniDiffusionConfig(
    model=str(folder / "model"), dtype=torch.float32, enforce_eager=True, master_port=port, parallel_config=parallel
)
config.enrich_config()
adapter = LoRARequest("adapter", 1, str(folder / "adapter"))
sampling = OmniDiffusionSamplingParams(
    height=64, width=64, num_inference_steps=2, true_cfg_scale=4.0, seed=1, lora_request=adapter
)
request = OmniDiffusionRequest({"prompt": "a cube", "negative_prompt": "blur"}, sampling, "first")
DiffusionWorker(rank, rank, config).execute_model(request, config)
dist.barrier()
