"""miles_diffusion's models that have no family file. They need diffusers 0.43 and ltx-core."""

import diffusers
import torch

from tests.labs.zoo import SMALL, TEXT, TOKENS, Model, positions


def _one_by_one(call):
    """These models take one packed sequence at a time."""

    def calls(dit, x, t, c):
        rows = ({name: value[row] for name, value in c.items()} for row in range(len(x)))
        return torch.cat([call(dit, x[row : row + 1], t[row], own) for row, own in enumerate(rows)])

    return calls


def krea2():
    def call(dit, x, t, c):
        ids = torch.cat([torch.zeros(TOKENS, 3), positions(3, 0)])
        return dit(x, c["text"].unflatten(2, (2, -1)), t / 1000, ids, c["mask"].bool())[0]

    text = {"text_hidden_dim": TEXT // 2, "num_text_layers": 2, "text_intermediate_size": 16}
    text |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2}
    dit = diffusers.Krea2Transformer2DModel(
        **SMALL, **text, in_channels=8, num_key_value_heads=1, intermediate_size=32, axes_dims_rope=(4, 6, 6)
    )
    return Model(dit, call, (16, 8), "transformer_blocks.1.attn.to_v")


def cosmos3():
    def call(dit, x, t, c):
        vision = torch.arange(TOKENS, TOKENS + 32)
        return dit(
            input_ids=(c["text"].abs().sum(1) * 7).long() % 64,
            text_indexes=torch.arange(TOKENS),
            position_ids=torch.cat([torch.zeros(TOKENS, 3), positions(3, 0, 1)]).T,
            und_len=TOKENS,
            sequence_length=TOKENS + 32,
            vision_tokens=[x],
            vision_token_shapes=[(2, 4, 4)],
            vision_sequence_indexes=vision,
            vision_mse_loss_indexes=vision,
            vision_timesteps=t.repeat(32),
            vision_noisy_frame_indexes=[torch.arange(2)],
        ).sample[0]

    sizes = {"head_dim": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "latent_channel": 4, "patch_latent_dim": 16}
    dit = diffusers.Cosmos3OmniTransformer(**sizes, rope_scaling={"mrope_section": [4, 2, 2]}, dtype="float32")
    return Model(dit, _one_by_one(call), (4, 2, 8, 8), "proj_out")


def minimax_h3():
    def call(dit, x, t, c):
        tags = torch.tensor([1] * TOKENS + [2] * 6 + [0] * 16)
        return -dit(
            hidden_states=x,
            audio_hidden_states=c["audio"][None],
            encoder_hidden_states=c["text"][None],
            timestep=torch.stack([1 - t / 1000, 1 - (t / 1000) ** 2]),
            timestep_indices=(tags == 2).long(),
            token_tags=tags,
            position_ids=torch.cat([torch.zeros(TOKENS + 6, 3), positions(3, 0)]),
            **{f"{name}_indices": (tags == tag).nonzero()[:, 0] for tag, name in enumerate(("video", "text", "audio"))},
        ).sample

    sizes = {"hidden_size": 32, "ffn_dim": 32, "time_embed_hidden_dim": 32, "time_embed_dim": 16, "rope_freq_dim": 2}
    dit = diffusers.MiniMaxH3Transformer3DModel(**SMALL, **sizes, in_channels=4, audio_in_channels=8, text_dim=TEXT)
    return Model(dit, _one_by_one(call), (16, 16), "transformer_blocks.1.attn.to_v", {"audio": (6, 8)})


def ltx_core():
    from ltx_core.guidance.perturbations import BatchedPerturbationConfig
    from ltx_core.model.transformer import LTXModel, Modality, X0Model

    def call(model, x, t, c):
        def stream(latent, places):
            spans = torch.stack([places, places + 1], -1).expand(len(x), -1, -1, -1)
            times = (t / 1000)[:, None, None].repeat(1, latent.shape[1], 1)
            return Modality(latent, t / 1000, times, spans, c["text"].repeat(1, 1, 2))

        streams = stream(x, positions(3, 0).T), stream(c["audio"], torch.arange(6.0)[None])
        return (x - model(*streams, BatchedPerturbationConfig.empty(len(x)))[0]) / (t / 1000)[:, None, None]

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 8, "out_channels": 8}
    sizes["cross_attention_dim"] = 2 * TEXT
    model = LTXModel(num_layers=2, **sizes, **{f"audio_{name}": size for name, size in sizes.items()})
    return Model(X0Model(model), call, (16, 8), "velocity_model.transformer_blocks.1.attn1.to_v", {"audio": (6, 8)})
