"""The frameworks whose steps are recorded without being asked for. Start-up reads this, so it imports nothing.

Each entry has the form of a user's TOML file; entries.py says what the keys mean.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FLOW_FACTORY: "dict[str, Any]" = {
    "arguments": {"timestep_next": "timestep_next", "sde_type": ["dynamics_type", "self.dynamics_type"]},
    "timestep_scale": 1000,
    "sde_types": {"Flow-SDE": "sde", "CPS": "cps", "Dance-SDE": "dance", "ODE": "ode"},
    # Its trainers ask for the log-prob alone, and the step leaves out whatever they did not ask for.
    "requests": {"return_kwargs": ["next_latents_mean", "std_dev_t"]},
}

TABLE: "tuple[dict[str, Any], ...]" = (
    {
        "name": "flow_grpo",
        "modules": ["flow_grpo"],
        "steps": [
            {"function": "flow_grpo.diffusers_patch.sd3_sde_with_logprob:sde_step_with_logprob"},
            {"function": "flow_grpo.diffusers_patch.wan_pipeline_with_logprob:sde_step_with_logprob"},
        ],
    },
    # It scores no step, and its package has flow_grpo's name.
    {"name": "DiffusionNFT", "modules": ["flow_grpo.diffusers_patch.solver"], "replaces": "flow_grpo"},
    {
        "name": "miles_diffusion",
        "modules": ["miles"],
        "models": ["ltx_core.model.transformer.model.LTXModel"],
        "steps": [
            {
                "function": "miles.backends.fsdp_utils.sde_step_backend:SdeStepBackend.sde_step_logprob",
                "arguments": {
                    "sigma": "sigmas",
                    "sigma_next": "next_sigmas",
                    "sigmas": "self.scheduler.sigmas",
                    "timesteps": "self.scheduler.timesteps",
                    "sde_type": "self.__class__.__name__",
                },
                "results": {
                    "prev_sample": ["prev_sample", 0],
                    "log_prob": ["log_prob", 1],
                    "mean": ["prev_mean", 2],
                    "std": ["noise_std", 3],
                },
                "sde_types": {
                    "DiffusersSdeStepBackend": "sde",
                    "FlowSdeStepBackend": "sde",
                    "CpsSdeStepBackend": "cps",
                },
            },
            {"function": "miles.utils.sde_log_prob:sde_step_with_logprob"},
        ],
    },
    {
        "name": "Flow-Factory",
        "modules": ["flow_factory"],
        "steps": [
            {
                "function": "flow_factory.scheduler.flow_match_euler_discrete:FlowMatchEulerDiscreteSDEScheduler.step",
                "results": {
                    "prev_sample": ["next_latents", 0],
                    "log_prob": ["log_prob", 3],
                    "mean": ["next_latents_mean", 1],
                    "std": ["std_dev_t", 4],
                },
                **_FLOW_FACTORY,
            },
            {
                "function": "flow_factory.scheduler.unipc_multistep:UniPCMultistepSDEScheduler.step",
                "results": {
                    "prev_sample": ["next_latents", 0],
                    "log_prob": ["log_prob", 1],
                    "mean": ["next_latents_mean", 2],
                    "std": ["std_dev_t", 3],
                },
                **_FLOW_FACTORY,
            },
        ],
    },
    {
        "name": "verl-omni",
        "modules": ["verl_omni"],
        "steps": [
            {
                "function": "verl_omni.pipelines.schedulers.flow_match_sde"
                ":FlowMatchSDEDiscreteScheduler.sample_previous_step",
                "arguments": {"counter": "self.step_index"},
                "results": {"prev_sample": 0, "log_prob": 1, "mean": 2, "std": 3},
                "sde_types": {"sde": "sde", "cps": "cps", "dance_sde": "dance"},
            }
        ],
    },
    {
        "name": "UniRL",
        "modules": ["unirl"],
        "steps": [
            {
                "function": "unirl.sde.kernels:StepStrategy.denoise",
                "arguments": {"sde_type": "self.canonical_name", "log_prob_no_const": "self.log_prob_no_const"},
                "results": {"prev_sample": 0, "log_prob": 1, "mean": 2},
                "sde_types": {"flow": "sde", "cps": "cps", "dance": "dance"},
            }
        ],
    },
    {
        "name": "DanceGRPO",
        # FastVideo, from which it was forked, has the same package and none of these modules.
        "modules": ["fastvideo.dataset.latent*_rl_datasets"],
        "steps": [
            {
                "function": "__main__:flux_step",
                "parameters": ["model_output", "latents", "eta", "sigmas", "index", "prev_sample", "grpo"],
                # Between them is the predicted clean latent, which has the shape of a mean.
                "results": {"prev_sample": 0, "log_prob": 2},
            }
        ],
    },
)
