"""The process that owns the engine: `python -m paritycheck.paired.engine.host MAILBOX`."""

import itertools
import logging
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from paritycheck.dump.engines import SGLANG, VLLM_OMNI
from paritycheck.errors import InputError
from paritycheck.paired.children import end_with_parent
from paritycheck.paired.engine.omni_sampler import OmniSampler
from paritycheck.paired.engine.sglang_sampler import SglangSampler
from paritycheck.paired.mailbox import READY, START, EngineStart, Job, Trajectory, post, receive
from paritycheck.paired.recipe.model import dit_names, replay_of
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.paired.rewards import reward_named


class Sampler(Protocol):
    def load_adapters(self, job: Job) -> None: ...

    def sample(self, recipe: Recipe, prompt: str, seed: int) -> tuple[Trajectory, np.ndarray]:
        """One trajectory and its frames."""


_SAMPLERS: dict[str, Callable[[Recipe, Path], Sampler]] = {SGLANG: SglangSampler, VLLM_OMNI: OmniSampler}


def main(mailbox: Path) -> None:
    end_with_parent(mailbox)
    start = receive(mailbox / START, EngineStart)
    reward_named(start.recipe.rollout.reward)
    model = _place_model(start, mailbox)
    post(mailbox / "model", str(model))
    sampler = _SAMPLERS[start.recipe.engine.name](start.recipe, model)
    post(mailbox / READY, True)
    for number in itertools.count():
        job = receive(mailbox / f"job-{number}", Job)
        post(mailbox / f"done-{number}", _roll_out(sampler, job))


def _place_model(start: EngineStart, mailbox: Path) -> Path:
    """sglang chooses a model's configuration by its folder's name, so every model gets its family's name."""
    import torch

    replay = replay_of(start.recipe)
    source = Path(start.source) if start.source else mailbox / "random"
    if not start.source:
        torch.manual_seed(0)
        replay.build(source, start.recipe.random_dit)
    link = mailbox / replay.model_ids[min(len(dit_names(source)), len(replay.model_ids)) - 1]
    link.symlink_to(source)
    return link


def _roll_out(sampler: Sampler, job: Job) -> list[float]:
    import torch

    recipe, rollout = job.recipe, job.recipe.rollout
    sampler.load_adapters(job)
    reward = reward_named(rollout.reward)
    prompts = [prompt for prompt in rollout.prompts for _ in range(rollout.group_size)]
    seeds = np.random.SeedSequence([recipe.seed, job.index]).generate_state(len(prompts)).tolist()
    samples, scores = [], []
    # One output a request: in a batch sglang broadcasts cond, and a trainer's fp32 bits then differ.
    for prompt, seed in zip(prompts, seeds, strict=True):
        trajectory, frames = sampler.sample(recipe, prompt, seed)
        score = float(reward(frames, prompt))
        if not math.isfinite(score):
            raise InputError(f"The reward {rollout.reward} returned {score} for {prompt!r}. Return a finite number.")
        samples.append({**trajectory, "reward": score})
        scores.append(score)
    torch.save(samples, job.out)
    return scores


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception:
        # An ordinary exit would wait for the workers.
        logging.getLogger(__name__).exception("The engine's host failed")
        os._exit(1)
