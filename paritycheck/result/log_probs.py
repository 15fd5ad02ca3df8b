"""What a result says of the gap between the two sides' log-probs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Log-prob metrics, under miles_diffusion's names. Three of the rest split the gap, as mean magnitudes."""

    samples: int
    log_prob_mean_abs_diff: float
    approx_kl: float
    ratio_abs_minus_1: float
    clipfrac: float
    model_output_mean_abs_diff: float | None = None
    model_output_max_abs_diff: float | None = None
    model_output_rel_max: float | None = None
    prev_mean_diff_over_noise_std: float | None = None
    model_error: float | None = None
    latent_rounding: float | None = None
    formula_rounding: float | None = None
    # The share of samples that the rounding of the next latent would clip on its own.
    latent_clipfrac: float | None = None


@dataclass(frozen=True, kw_only=True)
class StepGap(Gap):
    step: int


@dataclass(frozen=True, kw_only=True)
class LogProb(Gap):
    # Worked out from the trainer's DiT outputs, because its step was not observed.
    derived: bool
    clip_range: float
    steps: tuple[StepGap, ...]
