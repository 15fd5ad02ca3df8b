"""A user's run of Sana, a DiT that no family describes: sana_stack.py make|rollout|train WORK [engine-eps] [fault]."""

import dataclasses
import json
import os
import socket
import string
import sys
from pathlib import Path

import torch

MODEL = "tiny-sana"


def make(work):
    from diffusers import AutoencoderDC, FlowMatchEulerDiscreteScheduler, SanaTransformer2DModel
    from transformers import Gemma2Config, Gemma2Model, GemmaTokenizer

    torch.manual_seed(0)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.ascii_lowercase]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "query_pre_attn_scalar": 16}
    gemma = Gemma2Config(vocab_size=64, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, **sizes)
    stages = {
        "block_types": "ResBlock",
        "block_out_channels": (32,) * 6,
        "layers_per_block": (1,) * 6,
        "qkv_multiscales": ((),) * 6,
    }
    parts = {
        "transformer": SanaTransformer2DModel(
            num_attention_heads=2,
            num_layers=2,
            num_cross_attention_heads=2,
            cross_attention_head_dim=32,
            cross_attention_dim=64,
            caption_channels=32,
            sample_size=4,
        ),
        "vae": AutoencoderDC(
            latent_channels=32, **{f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in stages.items()}
        ),
        "text_encoder": Gemma2Model(gemma),
        "tokenizer": GemmaTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[]),
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0),
    }
    index = {"_class_name": "SanaPipeline", "_diffusers_version": "0.37.0"}
    for name, part in parts.items():
        part.save_pretrained(work / MODEL / name)
        index[name] = [type(part).__module__.split(".")[0], type(part).__name__]
    (work / MODEL / "model_index.json").write_text(json.dumps(index))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rollout(work):
    from sglang.multimodal_gen import DiffGenerator

    ports = {name: free_port() for name in ("port", "master_port", "scheduler_port")}
    precisions = {"dit_precision": "fp32", "text_encoder_precisions": ["fp32"]}
    request = {"prompt": "a red cube", "negative_prompt": "blur", "height": 128, "width": 128, "num_inference_steps": 4}
    request |= {"quality": "exact", "generator_device": "cpu", "save_output": False, "rollout": True}
    request |= {"rollout_return_denoising_env": True, "rollout_return_dit_trajectory": True}
    with DiffGenerator.from_pretrained(
        model_path=str(work / MODEL), num_gpus=1, host="127.0.0.1", **precisions, **ports
    ) as engine:
        result = engine.generate(sampling_params_kwargs=request)
    torch.save(dataclasses.asdict(result.rollout_trajectory_data), work / "rollout.pt")


def train(work, *changes):
    from diffusers import SanaTransformer2DModel

    dit = SanaTransformer2DModel.from_pretrained(work / MODEL / "transformer")
    if "engine-eps" in changes:
        dit.caption_norm.eps = 1e-6
    if "fault" in changes:
        dit.transformer_blocks[1].attn2.to_k.weight.data *= 1.5
    data = torch.load(work / "rollout.pt", weights_only=True)
    trajectory = data["dit_trajectory"]
    for step in range(4):
        for branch in ("pos", "neg"):
            cond = data["denoising_env"][f"{branch}_cond_kwargs"]
            cond = {name: cond[name] for name in ("encoder_hidden_states", "encoder_attention_mask") if name in cond}
            latent, timestep = trajectory["latents"][:, step], trajectory["timesteps"][step : step + 1]
            dit(latent, timestep=timestep, **cond).sample.sum().backward()


if __name__ == "__main__":
    os.environ.update(TORCH_COMPILE_DISABLE="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    {"make": make, "rollout": rollout, "train": train}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
