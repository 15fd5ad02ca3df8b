"""What sglang knows about a call: its request, step, CFG branch and place among the workers."""

import sys
from dataclasses import dataclass
from typing import Any

from paritycheck.dump.schema import Scalar
from paritycheck.hooks.capture.current import fail
from paritycheck.hooks.capture.sink import STEPS, Evidence
from paritycheck.hooks.engines.protocol import Parallel

RUNTIME = "sglang.multimodal_gen.runtime"
SUPPORTED = "0.5.21, 0.5.23 and 1.0.1"


def moved(what: str, evidence: Evidence | None = None) -> None:
    version = getattr(sys.modules.get("sglang"), "__version__", "unknown")
    advice = f"paritycheck knows {SUPPORTED}: use one, or upgrade it"
    fail(f"sglang {version} has moved a hook point ({what}); {advice}", evidence)


@dataclass
class Context:
    requests: int = -1
    last_request: object = None
    last_step: int = -1
    # Inside the stage's own CFG loop, the only place that says which branch is running.
    in_branches: bool = False
    # The request that a guidance scale was last chosen for, and that scale.
    guidance: tuple[int, float] | None = None
    steps_hooked: bool = False

    def request_of(self, batch: Any, step: int | None) -> int:
        """Number requests as they are met. A caller may reuse a request's id, but then its steps start again."""
        identity = (id(batch), getattr(batch, "request_id", None))
        if identity != self.last_request or (step is not None and step < self.last_step):
            self.requests += 1
        self.last_request, self.last_step = identity, -1 if step is None else step
        return self.requests

    def circumstances(self, own: bool) -> dict[str, Any]:
        """The engine's fields of a call's record."""
        contexts = sys.modules.get(f"{RUNTIME}.managers.forward_context")
        if not hasattr(contexts, "_forward_context"):
            if own:
                moved("managers.forward_context")
            return {}
        context = vars(contexts)["_forward_context"]
        batch = getattr(context, "forward_batch", None)
        if batch is None:
            return {}
        if getattr(batch, "rollout", False) and not self.steps_hooked:
            moved("flow_sde_sampling", STEPS)
        step = context.current_timestep if isinstance(context.current_timestep, int) else None
        branch = None
        if self.in_branches or batch.is_cfg_negative:
            branch = "negative" if batch.is_cfg_negative else "positive"
        return {
            "request": self.request_of(batch, step),
            "step": step,
            "branch": branch,
            "warm_up": bool(batch.is_warmup),
            "rollout": bool(getattr(batch, "rollout", False)),
        }


def switches(model: Any) -> dict[str, Scalar]:
    """The settings with which sglang trades the reference's bits for speed."""
    found: dict[str, Scalar] = {"cache_dit": bool(vars(model).get("_is_cached"))}
    context = getattr(sys.modules.get(f"{RUNTIME}.managers.forward_context"), "_forward_context", None)
    request = getattr(getattr(context, "forward_batch", None), "sampling_params", None)
    levels = getattr(sys.modules.get("sglang.multimodal_gen.configs.sample.sampling_params"), "QUALITY_LEVELS", None)
    if levels and hasattr(request, "quality"):
        # The level that fuses nothing is "lossless" in 0.5.21. Later releases call it "exact", and fuse at "lossless".
        found |= {"quality": str(getattr(request, "quality", "")), "unfused_quality": levels[0]}
    if request is not None:
        found["teacache"] = bool(getattr(request, "enable_teacache", False))
    server = getattr(sys.modules.get(f"{RUNTIME}.server_args.server_args"), "_global_server_args", None)
    if server is not None:
        found["breakable_cuda_graph"] = bool(getattr(server, "enable_breakable_cuda_graph", False))
    return found


def parallel() -> Parallel:
    groups = sys.modules.get(f"{RUNTIME}.distributed.parallel_state")
    if groups is None:
        return {}
    found = {}
    for name in ("tp", "sp", "cfg"):
        if not hasattr(groups, f"_{name.upper()}"):
            moved(f"parallel_state._{name.upper()}")
        elif (group := getattr(groups, f"_{name.upper()}")) is not None and group.world_size > 1:
            found[name] = (group.rank_in_group, group.world_size)
    return found
