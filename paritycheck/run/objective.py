"""Whether a trainer scores its rollout's steps, as GRPO does, or regresses on latents, as NFT does."""

from collections.abc import Collection
from typing import Literal

from paritycheck.dump.loss import read_loss
from paritycheck.dump.opened import Event, Folder
from paritycheck.dump.sites import NEXT
from paritycheck.run.rows import rows_of

Objective = Literal["scores", "regresses", "unknown"]


def objective_of(folders: Collection[Folder]) -> Objective:
    """It is unknown where no loss was recorded, or none could be read."""
    steps = _steps_with_grad(folders)
    if not all(step.record.drew for step in steps):
        return "scores"
    # Such a step has no log-prob, so a ratio in the loss is one of regression errors, as AWM's is.
    if steps and not any(NEXT in step.table.index for step in steps):
        return "regresses"
    backwards = [backward for folder in folders for backward in read_loss(folder).backwards]
    if any(backward.ratios for backward in backwards):
        return "scores"
    return "regresses" if any(backward.obstacle is None for backward in backwards) else "unknown"


def idle_steps(folder: Folder) -> set[Event]:
    """The steps that were given no next latent, and yet are no sampler's.

    Flow-Factory's forward always ends in its step, also where the trainer wants the model's output alone.
    """
    if not (trained := _steps_with_grad([folder])) or objective_of([folder]) != "regresses":
        return set()
    keys = {row.key for row in rows_of(trained)}
    steps = (event for event in folder.events if event.record.kind == "step")
    return {step for step in steps if any(row.key in keys for row in rows_of([step]))}


def _steps_with_grad(folders: Collection[Folder]) -> list[Event]:
    return [e for folder in folders for e in folder.events if e.record.kind in ("step", "tap") and e.record.grad]
