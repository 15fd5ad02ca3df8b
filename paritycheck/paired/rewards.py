"""Rewards. Each takes a sample's frames, as uint8 of shape (frames, height, width, 3), and its prompt."""

import io
import pkgutil
from collections.abc import Callable

import numpy as np

Reward = Callable[[np.ndarray, str], float]


def jpeg_size(frames: np.ndarray, prompt: str) -> float:
    """Minus the mean size of a frame as a JPEG, in kB: the compressibility task."""
    from PIL import Image

    buffer = io.BytesIO()
    for frame in frames:
        Image.fromarray(frame).save(buffer, format="JPEG", quality=95)
    return -buffer.tell() / len(frames) / 1000


REWARDS: dict[str, Reward] = {"jpeg-size": jpeg_size}


def reward_named(name: str) -> Reward:
    return REWARDS.get(name) or pkgutil.resolve_name(name)
