"""Whether a trainer scores its rollout's steps, as GRPO does, or regresses on latents, as NFT does."""

from collections.abc import Collection
from typing import Literal

from paritycheck.dump.loss import read_loss
from paritycheck.dump.reader import Folder

Objective = Literal["scores", "regresses", "unknown"]


def objective_of(folders: Collection[Folder]) -> Objective:
    """It is unknown where no loss was recorded, or none could be read."""
    if any(event.record.kind in ("step", "tap") and event.record.grad for one in folders for event in one.events):
        return "scores"
    backwards = [backward for folder in folders for backward in read_loss(folder).backwards]
    if any(backward.ratios for backward in backwards):
        return "scores"
    return "regresses" if any(backward.obstacle is None for backward in backwards) else "unknown"
