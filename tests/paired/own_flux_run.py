"""A user's own Flux rollout and replay, which know nothing of paritycheck: own_flux_run.py MODEL."""

import os
import socket
import sys


def main(model):
    import torch
    from diffusers import FluxTransformer2DModel
    from sglang.multimodal_gen import DiffGenerator
    from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks
    from sglang.multimodal_gen.runtime.server_args import ServerArgs

    apply_plugin_hooks()
    arguments = ServerArgs.from_kwargs(
        model_path=model, host="127.0.0.1", dit_precision="fp32", text_encoder_precisions=("fp32", "fp32")
    )
    # torch's store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    arguments.master_port = port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    sampling = {"prompt": "a cube", "height": 64, "width": 64, "num_inference_steps": 4, "save_output": False}
    returned = {"rollout": True, "rollout_return_denoising_env": True, "rollout_return_dit_trajectory": True}
    with DiffGenerator.from_server_args(arguments) as engine:
        result = engine.generate({**sampling, **returned, "quality": "exact", "generator_device": "cpu"})
    del store

    path, env = result.rollout_trajectory_data.dit_trajectory, result.rollout_trajectory_data.denoising_env
    dit = FluxTransformer2DModel.from_pretrained(model, subfolder="transformer")
    text = env.pos_cond_kwargs["encoder_hidden_states"]
    for step in range(4):
        dit(
            hidden_states=path.latents[:, step].clone(),
            timestep=path.timesteps[step : step + 1] / 1000,
            guidance=env.guidance / 1000,
            encoder_hidden_states=text.clone(),
            pooled_projections=env.pos_cond_kwargs["pooled_projections"].clone(),
            img_ids=torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
            txt_ids=torch.zeros(text.shape[1], 3),
        )


if __name__ == "__main__":
    main(sys.argv[1])
