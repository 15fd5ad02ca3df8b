"""vLLM-Omni's own pipeline, as a user starts it: stock.py FOLDER FAMILY [ENGINE_JSON]."""

import json
import sys
from pathlib import Path

import torch

from paritycheck.families import family_named
from paritycheck.paired.engine.omni_sampler import prepare_process

folder, family, settings = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]) if sys.argv[3:] else {}
port = prepare_process(folder)

from vllm_omni.entrypoints.omni import Omni  # noqa: E402
from vllm_omni.inputs.data import OmniDiffusionSamplingParams  # noqa: E402

torch.manual_seed(0)
family_named(family).replay.build(folder / "model", {})
engine = Omni(model=str(folder / "model"), dtype="float32", enforce_eager=True, master_port=port, **settings)
try:
    for seed in (1, 2):
        sampling = OmniDiffusionSamplingParams(
            height=64, width=64, num_inference_steps=3, guidance_scale=4.5, seed=seed
        )
        engine.generate({"prompt": "a cube", "negative_prompt": "blur"}, [sampling], use_tqdm=False)
finally:
    engine.close()
