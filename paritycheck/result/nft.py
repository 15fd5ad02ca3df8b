"""The part of the result tree for negative-aware fine-tuning (NFT), which trains on samples with new noise."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NftFigures:
    # The trainer's rows, by the role of their pass.
    policy_rows: int
    old_rows: int
    reference_rows: int
    # False for a trainer alone.
    has_rollout: bool
    # The policy rows in which one of the rollout's samples shows through the noise.
    traced_rows: int
    # The versions of the old policy's weights, and those that the rollout is shown to have sampled with.
    old_versions: int
    matching_versions: int
