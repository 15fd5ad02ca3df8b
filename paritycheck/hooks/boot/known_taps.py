"""The step functions that are recorded without being asked for. Start-up needs them, so this imports nothing."""

# flow_grpo's and miles_diffusion's step functions.
KNOWN_TAPS = (
    "flow_grpo.diffusers_patch.sd3_sde_with_logprob:sde_step_with_logprob",
    "flow_grpo.diffusers_patch.wan_pipeline_with_logprob:sde_step_with_logprob",
    "miles.utils.sde_log_prob:sde_step_with_logprob",
)
