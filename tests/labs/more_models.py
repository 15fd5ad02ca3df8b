"""More of diffusers' models for the zoo, each called as its pipeline calls it."""

import diffusers
import torch

from tests.labs.zoo import SMALL, TEXT, TOKENS, Model, ancestral, ddim, ddim_v, positions

IMAGE, VIDEO = (4, 8, 8), (4, 2, 8, 8)
TO_V = "transformer_blocks.1.attn1.to_v"


def aura_flow():
    sizes = {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    dit = diffusers.AuraFlowTransformer2DModel(
        **sizes, sample_size=8, joint_attention_dim=TEXT, caption_projection_dim=32, pos_embed_max_size=16
    )
    return Model(
        dit, lambda dit, x, t, c: dit(x, c["text"], t / 1000)[0], IMAGE, "single_transformer_blocks.0.attn.to_v"
    )


def class_conditional():
    def call(dit, x, t, c):
        return dit(x, t.long(), (c["text"][:, 0, :4].abs().sum(1) * 100).long()).sample[:, :4]

    dit = diffusers.DiTTransformer2DModel(**SMALL, out_channels=8, sample_size=8)
    for block in dit.transformer_blocks:  # in training, it would drop labels at random
        block.norm1.emb.class_embedder.dropout_prob = 0
    return Model(dit, call, IMAGE, TO_V, sampler=ddim)


def lumina2():
    sizes = {"hidden_size": 24, "num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
    dit = diffusers.Lumina2Transformer2DModel(
        **sizes, in_channels=4, multiple_of=2, axes_dim_rope=(4, 4, 4), cap_feat_dim=TEXT
    )
    return Model(
        dit,
        lambda dit, x, t, c: -dit(x, 1 - t / 1000, c["text"], c["mask"])[0],
        IMAGE,
        "layers.1.feed_forward.linear_1",
    )


def mochi():
    dit = diffusers.MochiTransformer3DModel(
        **SMALL, pooled_projection_dim=16, in_channels=4, text_embed_dim=TEXT, time_embed_dim=8
    )
    return Model(dit, lambda dit, x, t, c: dit(x, c["text"], 1000 - t, c["mask"].bool())[0], VIDEO, TO_V)


def hunyuan_video():
    def call(dit, x, t, c):
        return dit(x, t, c["text"], c["mask"], c["pooled"], torch.full_like(t, 6000))[0]

    sizes = {"num_single_layers": 1, "num_refiner_layers": 1, "pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6)}
    dit = diffusers.HunyuanVideoTransformer3DModel(**SMALL, **sizes, in_channels=4, out_channels=4, text_embed_dim=TEXT)
    return Model(dit, call, VIDEO, "transformer_blocks.1.attn.to_v", {"pooled": (8,)})


def cogview4():
    def call(dit, x, t, c):
        size = torch.full((len(x), 2), 64.0)
        return dit(x, c["text"], t, size, size, 0 * size)[0]

    dit = diffusers.CogView4Transformer2DModel(
        **SMALL, in_channels=4, out_channels=4, text_embed_dim=TEXT, time_embed_dim=8, condition_dim=4
    )
    return Model(dit, call, IMAGE, TO_V)


def cosmos():
    def call(dit, x, t, c):
        # Each frame has a timestep of its own, and the first is given.
        frames = torch.stack([torch.full_like(t, 1e-4), t / 1000], 1)[:, None, :, None, None]
        return dit(x * 0.4, frames, c["text"], padding_mask=torch.zeros(1, 1, 8, 8))[0]

    dit = diffusers.CosmosTransformer3DModel(
        **SMALL, in_channels=4, out_channels=4, text_embed_dim=TEXT, adaln_lora_dim=4, max_size=(4, 16, 16)
    )
    return Model(dit, call, VIDEO, TO_V, sampler=ancestral)


def ltx_video():
    def call(dit, x, t, c):
        return dit(x, c["text"], t[:, None] * (torch.arange(32) >= 16), c["mask"], 2, 4, 4)[0]

    dit = diffusers.LTXVideoTransformer3DModel(
        **SMALL, in_channels=8, out_channels=8, cross_attention_dim=32, caption_channels=TEXT
    )
    return Model(dit, call, (32, 8), TO_V)


def chroma():
    def call(dit, x, t, c):
        mask = torch.cat([c["mask"], torch.ones(len(x), 16)], 1)
        return dit(x, c["text"], t / 1000, positions(3, 0), torch.zeros(TOKENS, 3), mask)[0]

    sizes = {"num_single_layers": 1, "approximator_hidden_dim": 16, "approximator_layers": 1}
    dit = diffusers.ChromaTransformer2DModel(
        **SMALL, **sizes, in_channels=8, joint_attention_dim=TEXT, axes_dims_rope=(4, 6, 6)
    )
    return Model(dit, call, (16, 8), "transformer_blocks.1.attn.to_v")


def latte():
    sizes = {"in_channels": 4, "out_channels": 8, "cross_attention_dim": 32, "sample_size": 8, "patch_size": 2}
    dit = diffusers.LatteTransformer3DModel(
        **SMALL, **sizes, norm_type="ada_norm_single", caption_channels=TEXT, video_length=2
    )
    return Model(dit, lambda dit, x, t, c: dit(x, t.long(), c["text"])[0].chunk(2, 1)[0], VIDEO, TO_V, sampler=ddim)


def stable_audio():
    def call(dit, x, t, c):
        return dit(x / (1 + (t[0] / 1000) ** 2).sqrt(), t[:1] / 1000, c["text"], c["length"])[0]

    sizes = {"in_channels": 4, "out_channels": 4, "num_key_value_attention_heads": 2, "cross_attention_dim": 32}
    dit = diffusers.StableAudioDiTModel(
        **SMALL, **sizes, time_proj_dim=8, global_states_input_dim=8, cross_attention_input_dim=TEXT
    )
    return Model(dit, call, (4, 32), TO_V, {"length": (1, 8)}, ddim_v)


def prior():
    dit = diffusers.PriorTransformer(**SMALL, embedding_dim=TEXT, num_embeddings=TOKENS, clip_embed_dim=TEXT)

    def call(dit, x, t, c):
        return dit(x, t[0].long(), c["pooled"], c["text"], c["mask"])[0]

    return Model(dit, call, (TEXT,), TO_V, {"pooled": (TEXT,)}, ddim)


def stable_video():
    def call(unet, x, t, c):
        sigma = t[0] / 128
        joined = torch.cat([x / (sigma**2 + 1).sqrt(), c["image"]], 2)
        return unet(joined, sigma.log() / 4, c["text"][:, :1], torch.tensor([[6.0, 127, 0.02]] * len(x)))[0]

    unet = diffusers.UNetSpatioTemporalConditionModel(
        down_block_types=("CrossAttnDownBlockSpatioTemporal",),
        up_block_types=("CrossAttnUpBlockSpatioTemporal",),
        block_out_channels=(32,),
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
        layers_per_block=1,
        cross_attention_dim=TEXT,
        num_attention_heads=2,
    )
    layer = "mid_block.attentions.0.transformer_blocks.0.attn1.to_v"
    return Model(unet, call, (2, 4, 4, 4), layer, {"image": (2, 4, 4, 4)}, ancestral)


def cascade():
    sizes = {"conditioning_dim": 16, "block_out_channels": (16, 16), "num_attention_heads": (2, 2), "dropout": (0, 0)}
    sizes |= {"down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1), "clip_text_in_channels": None}
    unet = diffusers.StableCascadeUNet(**sizes, in_channels=4, out_channels=4, clip_text_pooled_in_channels=TEXT)
    return Model(unet, lambda unet, x, t, c: unet(x, t / 1000, c["text"][:, :1])[0], IMAGE, "clf.1", sampler=ddim)


def unconditional():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(**blocks, layers_per_block=1, norm_num_groups=4)
    return Model(unet, lambda unet, x, t, c: unet(x, t[0].long()).sample, (3, 8, 8), "conv_out", sampler=ddim)
