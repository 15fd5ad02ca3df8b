"""Hooks on the sglang engine: its step and its guidance scale."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from paritycheck.dump.schema import Scalar
from paritycheck.hooks.capture.current import current, guards_steps
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import STEPS
from paritycheck.hooks.engines.protocol import row_fraction
from paritycheck.hooks.engines.sglang.context import RUNTIME, Context, moved, parallel
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import qualified
from paritycheck.hooks.tensors.sheet import Sheet
from paritycheck.hooks.tensors.signature import Signature
from paritycheck.hooks.tensors.steps import add_tensors, open_step, write_step

_STEP_ARGUMENTS = {"batch", "model_output", "sample", "current_sigma", "next_sigma"}
_DEBUG, _LOG_PROBS = "append_local_rollout_debug_tensors", "append_local_rollout_log_probs"


@dataclass
class _Step:
    sheet: Sheet
    function: str
    settings: dict[str, Scalar]
    fields: dict[str, Any]
    results: dict[str, Any] = field(default_factory=dict)


@guards_steps
def _open_step(context: Context, owner: Any, arguments: dict[str, Any]) -> _Step | None:
    sink = current()
    if sink is None or not sink.has_room():
        return None
    batch, sample, output = arguments["batch"], arguments["sample"], arguments["model_output"]
    if not (hasattr(owner, "debug_mode") or hasattr(batch, "rollout_debug_mode")):
        moved("the step's debug mode", STEPS)
        return None
    index = arguments.get("step_index", getattr(batch, "_rollout_loop_step_index", None))
    request = context.request_of(batch, index)

    # The controller has the settings; in 0.5.21 the request has them.
    def setting(name: str) -> Any:
        return getattr(owner, name) if "step_index" in arguments else getattr(batch, f"rollout_{name}", None)

    window = setting("sde_step_indices")
    scale = context.guidance[1] if context.guidance and context.guidance[0] == request else batch.guidance_scale
    settings: dict[str, Scalar] = {
        "guidance_scale": float(scale) if batch.do_classifier_free_guidance else 1.0,
        "noise_level": float(setting("noise_level")),
        "sde_type": "ode" if window is not None and index is not None and index not in window else setting("sde_type"),
        "log_prob_no_const": bool(setting("log_prob_no_const")),
    }
    sink.settle(sample.device, row_fraction(sink.settings.rows, parallel()))
    sheet = open_step(sink, len(sample), sample, sink.process.row_fraction)
    schedule = {"sigma": arguments["current_sigma"], "sigma_next": arguments["next_sigma"], "sigmas": owner.sigmas}
    add_tensors(sheet, {"sample": sample, "model_output": output, **schedule})
    fields = {"side": sink.settings.side or "rollout", "request": request, "step": index, "drew": True}
    fields |= {"warm_up": bool(batch.is_warmup), "grad": output.requires_grad}
    return _Step(sheet, f"{qualified(type(owner))}.flow_sde_sampling", settings, fields)


@contextlib.contextmanager
def _listening(owner: Any, batch: Any, results: dict[str, Any]) -> Iterator[None]:
    """The engine hands out its mean only in debug mode: turn that on, and keep from it what it did not ask for."""
    holder, switch = (owner, "debug_mode") if hasattr(owner, "debug_mode") else (batch, "rollout_debug_mode")
    debugging, append_debug, append_log_probs = (
        getattr(holder, switch),
        getattr(owner, _DEBUG),
        getattr(owner, _LOG_PROBS),
    )

    def debug(*args: Any, **kwargs: Any) -> None:
        results.update(mean=kwargs.get("prev_sample_mean"), std=kwargs.get("noise_std_dev"))
        if debugging:
            append_debug(*args, **kwargs)

    def log_probs(*args: Any, **kwargs: Any) -> None:
        results["sum_and_count"] = (*args, *kwargs.values())[-2:]
        append_log_probs(*args, **kwargs)

    outer = {name: vars(owner)[name] for name in (_DEBUG, _LOG_PROBS) if name in vars(owner)}
    setattr(holder, switch, True)
    vars(owner).update({_DEBUG: debug, _LOG_PROBS: log_probs})
    try:
        yield
    finally:
        setattr(holder, switch, debugging)
        del vars(owner)[_DEBUG], vars(owner)[_LOG_PROBS]
        vars(owner).update(outer)


@guards_steps
def _add_results(step: _Step, drawn: Any) -> None:
    if step.results.get("mean") is None or "sum_and_count" not in step.results:
        moved("the step's mean and log-prob", STEPS)
        return
    total, count = step.results["sum_and_count"]
    with unobserved():
        log_prob = total / count
    found = {"mean": step.results["mean"], "std": step.results["std"], "log_prob": log_prob, "drawn": drawn}
    add_tensors(step.sheet, found)


@guards_steps
def _write(step: _Step, result: Any) -> None:
    stored = result[0] if isinstance(result, tuple) else getattr(result, "prev_sample", result)
    add_tensors(step.sheet, {"prev_sample": stored})
    write_step(step.sheet, step.function, step.settings, parallel(), **step.fields)


class StepHooks:
    def __init__(self, patches: Patches, context: Context) -> None:
        self._patches, self._context = patches, context
        # One entry for each scheduler step that is running: the steps that wait for the latent that it returns.
        self._waiting: list[list[_Step]] = []
        self._taken = 0

    def install(self) -> None:
        for module, hook in (
            ("post_training.flow_rollout_controller", self._hook_sampling),
            ("post_training.scheduler_rl_mixin", self._hook_sampling),
            ("models.schedulers.scheduling_flow_match_euler_discrete", self._hook_scheduler),
            ("pipelines_core.stages.denoising", self._hook_stage),
        ):
            self._patches.imports.when_imported(f"{RUNTIME}.{module}", hook)

    @guards_steps
    def _hook_sampling(self, module: ModuleType) -> None:
        for cls in list(vars(module).values()):
            if isinstance(cls, type) and cls.__module__ == module.__name__ and "flow_sde_sampling" in vars(cls):
                signature = Signature.of(vars(cls)["flow_sde_sampling"], skip=1)
                if signature.order.keys() >= _STEP_ARGUMENTS and hasattr(cls, _DEBUG) and hasattr(cls, _LOG_PROBS):
                    self._patches.hook(cls, "flow_sde_sampling", functools.partial(self._sampling, signature))
                    self._context.steps_hooked = True

    def _sampling(self, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        """The engine calls a replacement as it called its own function, so that one's signature names the arguments."""

        @functools.wraps(original)
        def flow_sde_sampling(owner: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(args, kwargs)
            step = _open_step(self._context, owner, arguments)
            if step is None:
                return original(owner, *args, **kwargs)
            taken = self._taken
            with _listening(owner, arguments["batch"], step.results):
                drawn = original(owner, *args, **kwargs)
            if self._taken != taken:
                # A replacement has called the function that it replaced, whose wrapper has the step.
                return drawn
            self._taken += 1
            _add_results(step, drawn)
            if self._waiting:
                self._waiting[-1].append(step)
            else:
                _write(step, None)
            return drawn

        return flow_sde_sampling

    @guards_steps
    def _hook_scheduler(self, module: ModuleType) -> None:
        self._patches.hook(module.FlowMatchEulerDiscreteScheduler, "step", self._stepping)

    def _stepping(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            self._waiting.append([])
            try:
                result = original(*args, **kwargs)
            finally:
                steps = self._waiting.pop()
            for waiting in steps:
                _write(waiting, result)
            return result

        return step

    @guards_steps
    def _remember_guidance(self, arguments: dict[str, Any]) -> None:
        batch, index = arguments["batch"], arguments["timestep_index"]
        config = arguments["server_args"].pipeline_config
        scale = config.get_classifier_free_guidance_scale(batch, arguments["current_guidance_scale"])
        if scale is not None:
            self._context.guidance = (self._context.request_of(batch, index), scale)

    @guards_steps
    def _hook_stage(self, module: ModuleType) -> None:
        original = getattr(getattr(module, "DenoisingStage", None), "_predict_noise_with_cfg", None)
        needed = {"batch", "timestep_index", "server_args", "current_guidance_scale"}
        if original is None or not needed <= inspect.signature(original).parameters.keys():
            moved("DenoisingStage._predict_noise_with_cfg")
            return
        predicting = functools.partial(self._predicting, Signature.of(original))
        self._patches.hook(module.DenoisingStage, "_predict_noise_with_cfg", predicting)

    def _predicting(self, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def predict(*args: Any, **kwargs: Any) -> Any:
            self._remember_guidance(signature.bind(args, kwargs))
            self._context.in_branches = True
            try:
                return original(*args, **kwargs)
            finally:
                self._context.in_branches = False

        return predict
