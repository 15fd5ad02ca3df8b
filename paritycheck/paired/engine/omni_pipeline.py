"""vLLM-Omni's own pipelines with an SDE step. The engine has none, so every RL framework gives it such a class."""

import pkgutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paritycheck.paired import step
from paritycheck.paired.mailbox import START, EngineStart, Trajectory, receive
from paritycheck.paired.recipe.model import OMNI_PIPELINES, dit_names, read_index

# The DiT's arguments that are not its cond.
_NOT_COND = ("hidden_states", "timestep", "current_model")


def sampling_pipeline(od_config: Any) -> Any:
    model = Path(od_config.model)
    stock = pkgutil.resolve_name(OMNI_PIPELINES[read_index(model)["_class_name"]])
    pipeline = type(stock.__name__, (_Sampling, stock), {})(od_config=od_config)
    # Qwen-Image's encoder keeps the dtype of its checkpoint, and its DiT casts no cond.
    pipeline.text_encoder.to(od_config.dtype)
    if plugin := receive(model.with_name(START), EngineStart).recipe.engine.plugin:
        for name in dit_names(model):
            pkgutil.resolve_name(plugin)(getattr(pipeline, name))
    return pipeline


class _Sampling:
    """Goes before a stock pipeline. It changes the step alone: the loop, the DiT's calls and CFG stay the engine's."""

    od_config: Any
    scheduler: Any

    def forward(self, batch: Any) -> Any:
        self._sampling = batch.sampling_params_list[0]
        self._seen: dict[str, list[Tensor]] = defaultdict(list)
        (output,) = super().forward(batch)  # type: ignore[misc]
        output.trajectory_latents = Trajectory(
            latents=torch.stack(self._seen["latents"], 1),
            guided_outputs=torch.stack(self._seen["guided"], 1),
            log_probs=torch.stack(self._seen["log_probs"], 1),
            timesteps=self.scheduler.timesteps,
            sigmas=self.scheduler.sigmas,
            positive=self._cond[0],
            negative=self._cond[1],
        )
        return [output]

    def prepare_latents(self, *args: Any, **kwargs: Any) -> Tensor:
        # Latents stay in fp32 between steps, so that the trainer scores the very one that was drawn.
        return super().prepare_latents(*args, **kwargs).float()  # type: ignore[misc]

    def predict_noise_maybe_with_cfg(
        self,
        do_true_cfg: bool,
        true_cfg_scale: float,
        positive_kwargs: Any,
        negative_kwargs: Any,
        *args: Any,
        **kw: Any,
    ) -> Tensor:
        branches = positive_kwargs, negative_kwargs or {}
        self._cond = [{name: value for name, value in one.items() if name not in _NOT_COND} for one in branches]
        for arguments in filter(None, branches):
            arguments["hidden_states"] = arguments["hidden_states"].to(self.od_config.dtype)
        predict = super().predict_noise_maybe_with_cfg  # type: ignore[misc]
        return predict(do_true_cfg, true_cfg_scale, positive_kwargs, negative_kwargs, *args, **kw)

    def scheduler_step_maybe_with_cfg(self, guided: Tensor, timestep: Tensor, latents: Tensor, *_: Any) -> Tensor:
        index, sigmas = len(self._seen["guided"]), self.scheduler.sigmas.to(latents.device)
        # The warm-up request has no settings.
        settings = self._sampling.extra_args.get("step", {"sde_steps": ()})
        if index in settings["sde_steps"]:
            generator = self._sampling.generator
            following, log_prob, _mean, _std = step.sde_step_with_logprob(
                model_output=guided,
                sample=latents,
                prev_sample=None,
                sigmas=sigmas,
                steps=torch.full((len(latents),), index, device=latents.device),
                noise_level=settings["noise_level"],
                sde_type=settings["sde_type"],
                noise=torch.randn(latents.shape, generator=generator, device=generator.device).to(latents.device),
            )
        else:
            following = latents + (sigmas[index + 1] - sigmas[index]) * guided.float()
            log_prob = latents.new_zeros(len(latents))
        self._seen["latents"] += [following] if index else [latents, following]
        self._seen["guided"].append(guided)
        self._seen["log_probs"].append(log_prob)
        return following
