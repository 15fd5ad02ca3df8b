"""h3_rollout.py OUT.pt NOISE_LEVEL: a tiny random MiniMax H3, in sglang's own DiT, denoising loop and step."""

import importlib
import os
import socket
import sys
from types import SimpleNamespace

import torch
from sglang.multimodal_gen.configs.models.dits.minimax_h3 import MiniMaxH3DiTArchConfig, MiniMaxH3DiTConfig
from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.models.dits.minimax_h3 import MiniMaxH3DiTModel
from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

loop, steps, sequences, stage = (
    importlib.import_module(
        f"sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.minimax_h3.{name}"
    )
    for name in ("denoise_loop", "minimax_h3_rollout", "packed_sequence", "stages.denoising")
)
SIGMAS, WIDTH, CPU = [0.95, 0.8577, 0.7138, 0.5, 0.0], 64, torch.device("cpu")


def build():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    # Checking the arguments would take a whole checkpoint.
    set_global_server_args(object.__new__(ServerArgs))
    parallel_state.maybe_init_distributed_environment_and_model_parallel(tp_size=1, sp_size=1)
    sizes = {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH, "time_embed_hidden_size": WIDTH, "time_embed_dim": 32}
    sizes |= {"adaln_out_features": 18 * WIDTH, "final_adaln_out_features": 2 * WIDTH, "text_dim": 16}
    sizes |= {"num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2}
    model = MiniMaxH3DiTModel(MiniMaxH3DiTConfig(arch_config=MiniMaxH3DiTArchConfig(**sizes)), {})
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in name), weight.shape[-1] ** -0.5)
    model.rope.inv_freq.copy_(1 / 10000 ** (torch.arange(0, 32, 2) / 32))
    return model.eval()


def rollout(model, noise_level):
    packed = sequences.minimax_h3_packed_sequence(
        text_len=3, latent_t=2, latent_h=4, latent_w=4, audio_t=3, include_keyframe_cond=False
    )
    text, audio = torch.randn(3, 16).bfloat16(), [torch.randn(len(packed["audio_pos"]), 32)]
    branch = loop.MiniMaxH3DenoiseBranch(
        packed=packed, text_embeddings=text, token_tags=packed["token_tags"], device=CPU
    )
    request = SimpleNamespace(rollout=True, is_warmup=False, is_cfg_negative=False, enable_spectrum=False)
    request.rollout_sde_type, request.rollout_noise_level, request.rollout_sde_step_indices = (
        "sde",
        noise_level,
        [0, 1, 2],
    )
    collector = steps.MiniMaxH3RolloutCollector(SIGMAS)

    def forward(model, arguments, step):
        with set_forward_context(current_timestep=step, attn_metadata=None, forward_batch=request):
            return model(**arguments)

    with set_forward_context(current_timestep=0, attn_metadata=None):
        stage._precompute_refined_prompt_embeds(model, branch, device=CPU)
    loop.minimax_h3_denoise_loop(
        model=model,
        model_forward=forward,
        positive=branch,
        initial_video_rows=torch.randn(len(packed["img_pos"]), 96),
        initial_audio_rows=audio[0],
        keyframe_cond_rows=None,
        sigmas_video=SIGMAS,
        sigmas_audio=SIGMAS,
        device=CPU,
        on_step=lambda step, video_rows, audio_rows: audio.append(audio_rows.clone()),
        rollout_ctx=steps.MiniMaxH3RolloutCtx(request, torch.Generator().manual_seed(1), SIGMAS, collector),
    )
    data = collector.build_trajectory_data()
    found = {"latents": data.dit_trajectory.latents, "log_probs": data.rollout_log_probs}
    return found | {"audio": audio, "text": text, "packed": packed, "weights": model.state_dict()}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(rollout(build(), float(sys.argv[2])), sys.argv[1])
