"""What vLLM-Omni knows about a call: its request, step, CFG branch and place among the workers."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paritycheck.hooks.capture.current import fail
from paritycheck.hooks.engines.protocol import Parallel
from paritycheck.hooks.tensors.memory import unobserved

DIFFUSION = "vllm_omni.diffusion"
SUPPORTED = "0.30.0"
_WARM_UP_ID = "dummy_req_id"
# The tensor-parallel group is vLLM's.
_GROUPS = {
    "tp": "vllm.distributed.parallel_state",
    "sp": f"{DIFFUSION}.distributed.parallel_state",
    "cfg": f"{DIFFUSION}.distributed.parallel_state",
    "pp": f"{DIFFUSION}.distributed.parallel_state",
}


def moved(what: str) -> None:
    version = getattr(sys.modules.get("vllm_omni"), "__version__", "unknown")
    fail(f"vLLM-Omni {version} has moved a hook point ({what}); paritycheck knows {SUPPORTED}: use it, or upgrade")


@dataclass
class Context:
    requests: int = -1
    # While the worker serves them: the requests' ids and the pipeline. Requests in one batch count as one.
    serving: tuple[str, ...] = ()
    pipeline: Any = None
    # In step execution a request is served many times, and a batch may hold its rows at different steps.
    stepwise: bool = False
    last_served: tuple[str, ...] = ()
    branch: str | None = None
    # That of the latest prediction, which the step that follows it is given.
    guidance_scale: float | None = None

    def begin(self, ids: tuple[str, ...], pipeline: Any, stepwise: bool) -> None:
        self.requests += not (stepwise and ids == self.last_served)
        self.serving = self.last_served = ids
        self.pipeline, self.stepwise = pipeline, stepwise

    def end(self) -> None:
        self.serving, self.pipeline, self.guidance_scale = (), None, None

    def circumstances(self) -> dict[str, Any]:
        if not self.serving:
            return {}
        warm_up = all(name.partition("/")[0] == _WARM_UP_ID for name in self.serving)
        return {"request": self.requests, "step": self.step(), "branch": self.branch, "warm_up": warm_up}

    def step(self) -> int | None:
        """Few pipelines publish the step's index. Most keep its timestep, which has a place in the schedule."""
        if self.stepwise:
            return None
        if isinstance(index := getattr(_forward_context(), "denoise_step_idx", None), int):
            return index
        timestep = getattr(self.pipeline, "_current_timestep", None)
        timesteps = getattr(getattr(self.pipeline, "scheduler", None), "timesteps", None)
        if not (isinstance(timestep, Tensor) and isinstance(timesteps, Tensor) and timestep.numel() == 1):
            return None
        with unobserved():
            places = (timesteps.flatten() == timestep.item()).nonzero()
        return int(places) if len(places) == 1 else None


def _forward_context() -> Any:
    return getattr(sys.modules.get(f"{DIFFUSION}.forward_context"), "_forward_context", None)


def engine_config() -> Any:
    """The engine's settings, while it runs a model."""
    return getattr(_forward_context(), "omni_diffusion_config", None)


def parallel() -> Parallel:
    # A trainer's process may hold vLLM's groups for a language model.
    if engine_config() is None:
        return {}
    found = {}
    for axis, module in _GROUPS.items():
        if not hasattr(groups := sys.modules.get(module), name := f"_{axis.upper()}"):
            moved(f"{module}.{name}")
        elif (group := getattr(groups, name)) is not None and group.world_size > 1:
            found[axis] = (group.rank_in_group, group.world_size)
    if found.pop("pp", None):
        fail("under pipeline parallelism no process sees a whole call of the DiT; set pipeline_parallel_size=1")
    return found
