"""How the paired run's processes talk: by files in a folder, each of which appears whole.

torchrun passes no descriptors on to its ranks, and a socket would be one more port to guard.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

import msgspec

from paritycheck.errors import InputError
from paritycheck.files import write_whole
from paritycheck.paired.recipe.schema import Recipe

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

START = "start"
READY = "ready"
_POLL_SECONDS = 0.05


class EngineStart(msgspec.Struct, frozen=True):
    recipe: Recipe
    # The pipeline's folder; None to build the random one.
    source: str | None


class TrainerStart(msgspec.Struct, frozen=True):
    recipe: Recipe
    # The engine's message that names the pipeline's folder, once that is on disk.
    model_message: str


class Job(msgspec.Struct, frozen=True):
    """One rollout: load the adapters, sample, and save the samples."""

    recipe: Recipe
    index: int
    adapters: dict[str, str]
    out: str


class Trajectory(TypedDict):
    """What an engine returns of one sample."""

    # These three have a batch of one, then the step. The latents have one entry more than there are steps.
    latents: "Tensor"
    guided_outputs: "Tensor"
    log_probs: "Tensor"
    timesteps: "Tensor"
    sigmas: "Tensor"
    # The DiT's other arguments in each CFG branch. Without CFG, the negative one is empty.
    positive: dict[str, Any]
    negative: dict[str, Any]


def post(path: Path, message: Any) -> None:
    write_whole(path, msgspec.json.encode(message), quick=True)


def receive(path: Path, kind: type[T], meanwhile: Callable[[], None] = lambda: None) -> T:
    while not path.exists():
        try:
            meanwhile()
        except InputError:
            # A child may post its last message and end between the two looks.
            if not path.exists():
                raise
        time.sleep(_POLL_SECONDS)
    return msgspec.json.decode(path.read_bytes(), type=kind)
