"""Tiny random Z-Image and FLUX.2-klein pipelines, on the real sglang engine and on stock diffusers.

new_models.py make FOLDER              write both pipelines
new_models.py rollout|sample MODEL     the engine: a rollout for training, or plain inference
new_models.py pipeline MODEL [MODULE]  diffusers' pipeline. MODULE's output is made 2% too large.
new_models.py train MODEL [MODULE]     one GRPO update on that rollout
"""

import dataclasses
import json
import math
import sys
from pathlib import Path

import diffusers
import torch

from tests.stack.rollout import free_port

SIZE = {"height": 128, "width": 128, "num_inference_steps": 4}
PROMPTS, LEVEL = ["a red cube", "a blue bird on a wooden street sign"], 0.7


def _text(layers):
    import transformers
    from tokenizers import pre_tokenizers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: index for index, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *special])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=[], additional_special_tokens=special[1:])
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m['content'] }}<|im_end|>{% endfor %}"
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    sizes |= {"bos_token_id": 256, "eos_token_id": 258, "pad_token_id": 256}
    config = transformers.Qwen3Config(**sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    return {"tokenizer": tokenizer, "text_encoder": transformers.Qwen3ForCausalLM(config)}


def _save(folder, index, **parts):
    for name, weight in parts["transformer"].named_parameters():
        if "pad_token" in name or (weight.ndim == 1 and name.endswith("weight")):
            torch.nn.init.normal_(weight, float("pad_token" not in name), 0.1)
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        index[name] = [type(part).__module__.split(".")[0], type(part).__name__]
    (folder / "model_index.json").write_text(json.dumps(index | {"_diffusers_version": diffusers.__version__}))


def make(folder):
    torch.manual_seed(0)
    vae = {"block_out_channels": (8,) * 4, "norm_num_groups": 4, "sample_size": 128}
    vae |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False, "shift_factor": 0.1159}
    sizes = {"dim": 96, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 32}
    _save(
        folder / "tiny-z-image",
        {"_class_name": "ZImagePipeline"},
        transformer=diffusers.ZImageTransformer2DModel(**sizes, axes_dims=[8, 12, 12]),
        vae=diffusers.AutoencoderKL(latent_channels=16, **plain, **vae),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **_text(3),
    )
    # sglang reads these two sizes under other names than diffusers writes.
    config = folder / "tiny-z-image/transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_layers": 2, "num_attention_heads": 3}))
    sizes = {"num_layers": 2, "num_single_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": 96, "axes_dims_rope": (8,) * 4, "guidance_embeds": False}
    _save(
        folder / "tiny-flux.2-klein",
        {"_class_name": "Flux2KleinPipeline", "is_distilled": True},
        transformer=diffusers.Flux2Transformer2DModel(**sizes),
        vae=diffusers.AutoencoderKLFlux2(latent_channels=32, **vae),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        **_text(28),
    )


def _unguided(model):
    return {"guidance_scale": float("klein" in model.name), **SIZE}


def _generate(model, prompts, **settings):
    from sglang.multimodal_gen import DiffGenerator

    settings |= {"quality": "exact", "generator_device": "cpu", "save_output": False, **_unguided(model)}
    ports = {name: free_port() for name in ("port", "master_port", "scheduler_port")}
    with DiffGenerator.from_pretrained(
        model_path=str(model), host="127.0.0.1", dit_precision="bf16", **ports
    ) as engine:
        requests = ({**settings, "prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts, 1))
        return [engine.generate(sampling_params_kwargs=request) for request in requests]


def sample(model):
    _generate(model, PROMPTS[:1])


def rollout(model):
    returned = {"rollout_return_denoising_env": True, "rollout_return_dit_trajectory": True}
    results = _generate(model, PROMPTS, rollout=True, rollout_sde_type="sde", rollout_noise_level=LEVEL, **returned)
    torch.save([dataclasses.asdict(result.rollout_trajectory_data) for result in results], model / "rollout.pt")


def _load(model, faulty):
    pipe = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=torch.bfloat16)
    if faulty:
        inner = (module := pipe.transformer.get_submodule(faulty)).forward
        module.forward = lambda *args: inner(*args) * 1.02
    return pipe


def pipeline(model, faulty=None):
    _load(model, faulty)(prompt=PROMPTS[0], generator=torch.Generator().manual_seed(1), **_unguided(model))


def _velocity(pipe, x, t, cond):
    """As each pipeline calls its model."""
    text = cond["encoder_hidden_states"]
    if isinstance(pipe, diffusers.ZImagePipeline):
        caption = text[0][: int(cond["caption_valid_lens"][0])]
        return -torch.stack(pipe.transformer(list(x), (1000 - t) / 1000, [caption])[0])
    ids = {"txt_ids": pipe._prepare_text_ids(text), "img_ids": pipe._prepare_latent_ids(torch.zeros(1, 128, 8, 8))}
    return pipe.transformer(x, text, t.bfloat16() / 1000, **ids)[0]


def train(model, faulty=None):
    pipe = _load(model, faulty)
    optimizer = torch.optim.AdamW(pipe.transformer.train().parameters(), lr=1e-2)
    for data in torch.load(model / "rollout.pt", weights_only=False):
        latents, timesteps, sigmas = (data["dit_trajectory"][name] for name in ("latents", "timesteps", "sigmas"))
        for i in range(3):
            x, sigma, dt = latents[:, i].float(), sigmas[i], sigmas[i + 1] - sigmas[i]
            v = _velocity(pipe, x.bfloat16(), timesteps[i].reshape(1), data["denoising_env"]["pos_cond_kwargs"]).float()
            a = torch.sqrt(sigma / (1 - torch.where(sigma == 1, sigmas[1], sigma))) * LEVEL
            mean = x * (1 + a**2 / (2 * sigma) * dt) + v * (1 + a**2 * (1 - sigma) / (2 * sigma)) * dt
            std = a * torch.sqrt(-dt)
            log_prob = -((latents[:, i + 1] - mean) ** 2) / (2 * std**2) - torch.log(std * math.sqrt(2 * math.pi))
            (-(log_prob.flatten(1).mean(1) - data["rollout_log_probs"][:, i]).exp().mean()).backward()
    optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
