"""Record a trainer's step function."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from paritycheck.hooks.boot.known_taps import KNOWN_TAPS
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import current, fail, guarded, note
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import scalar
from paritycheck.hooks.tensors.sheet import Sheet
from paritycheck.hooks.tensors.steps import add_tensors, open_step, write_step

# Our name for a step's argument or result, and the names that trainers give it.
_ARGUMENTS = {
    "sample": ("sample", "latents", "latent", "x_t", "xt", "x"),
    "model_output": ("model_output", "noise_pred", "velocity", "v_pred", "v"),
    "prev_sample": ("prev_sample", "next_sample", "next_latents", "next_latent", "prev_latents", "x_next"),
    "sigma": ("sigma", "current_sigma"),
    "sigma_next": ("sigma_next", "next_sigma", "sigma_prev"),
    "steps": ("steps", "step", "step_index", "step_indices", "index"),
    "timestep": ("timestep", "timesteps", "t"),
    "noise_level": ("noise_level", "eta"),
}
_RESULTS = {
    "prev_sample": _ARGUMENTS["prev_sample"],
    "log_prob": ("log_prob", "log_probs", "logprob"),
    "mean": ("prev_sample_mean", "mean"),
    "std": ("std_dev_t", "std", "noise_std_dev"),
}


def _pick(values: Mapping[str, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    return {
        ours: next((values[n] for n in theirs if values.get(n) is not None), None) for ours, theirs in names.items()
    }


def _results(result: Any, sample: Tensor) -> dict[str, Any]:
    """Results by name where they have names. Otherwise flow_grpo's order, as far as their shapes bear it out."""
    if isinstance(result, Mapping):
        return _pick(result, _RESULTS)
    if hasattr(result, "_fields") or hasattr(result, "__dataclass_fields__"):
        return _pick({name: getattr(result, name, None) for names in _RESULTS.values() for name in names}, _RESULTS)
    items = list(result) if isinstance(result, tuple | list) else [result]
    if len(items) >= 4 and getattr(items[0], "shape", None) == getattr(items[2], "shape", None) == sample.shape:
        return dict(zip(_RESULTS, items, strict=False))
    tensors = [item for item in items if isinstance(item, Tensor)]
    latents = [tensor for tensor in tensors if tensor.shape == sample.shape]
    numbers = [tensor for tensor in tensors if tensor.shape != sample.shape and tensor.numel() in (1, len(sample))]
    found = dict(zip(("log_prob", "std"), numbers, strict=False))
    if len(latents) == 1:
        # A latent that comes first is the next one; after the log-prob it is the mean.
        return found | {"prev_sample" if tensors[0] is latents[0] else "mean": latents[0]}
    return found | dict(zip(("prev_sample", "mean"), latents, strict=False))


def _schedule(arguments: Mapping[str, Any], known: dict[str, Any], batch: int) -> dict[str, Any]:
    """The sigma table, and each row's place in it where the arguments settle that."""
    scheduler = next((value for value in arguments.values() if hasattr(value, "sigmas")), None)
    table = arguments.get("sigmas", getattr(scheduler, "sigmas", None))
    found = {"sigma": known["sigma"], "sigma_next": known["sigma_next"]}
    if table is None:
        return found
    found["sigmas"] = table = torch.as_tensor(table).detach().cpu()
    steps = None
    if isinstance(known["steps"], Tensor | int | list | tuple):
        steps = torch.as_tensor(known["steps"]).cpu().reshape(-1)
    elif known["timestep"] is not None and getattr(scheduler, "timesteps", None) is not None:
        wanted = torch.as_tensor(known["timestep"]).detach().cpu().reshape(-1, 1)
        hits = wanted == torch.as_tensor(getattr(scheduler, "timesteps", None)).cpu().reshape(1, -1)
        steps = hits.int().argmax(1) if bool((hits.sum(1) == 1).all()) else None
    if steps is None or steps.is_floating_point() or len(steps) not in (1, batch) or table.dim() != 1:
        return found
    if int(steps.min()) >= 0 and int(steps.max()) + 1 < len(table):
        looked_up = {"sigma": table[steps.long()], "sigma_next": table[steps.long() + 1]}
        found |= {name: value for name, value in looked_up.items() if found[name] is None}
    return found


@guarded
def _before(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    capture = current()
    if capture is None or torch._C._current_graph_task_id() != -1 or not capture.has_room():
        return None
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        # The call itself is about to raise this.
        return None
    bound.apply_defaults()
    arguments = {**kwargs, **bound.arguments}
    known = _pick(arguments, _ARGUMENTS)
    sample, output = known["sample"], known["model_output"]
    if not (isinstance(sample, Tensor) and isinstance(output, Tensor) and sample.dim() and len(sample)):
        fail(f"the tap {name} has no tensors called sample and model_output; tap another function, or use tap()")
        return None
    capture.settle(sample.device, capture.settings.rows)
    sheet: Sheet = open_step(capture, len(sample), sample, capture.process.row_fraction)
    with unobserved():
        schedule = _schedule(arguments, known, len(sample))
    add_tensors(sheet, {"sample": sample, "model_output": output, **schedule})
    level = known["noise_level"]
    settings = {key: arguments.get(key) for key in ("sde_type", "log_prob_no_const", "guidance_scale")}
    settings["noise_level"] = float(level) if isinstance(level, Tensor) and level.numel() == 1 else level
    plain_settings = {key: scalar(value) for key, value in settings.items() if scalar(value) is not None}
    given = known["prev_sample"]

    @guarded
    def after(result: Any) -> None:
        results = _results(result, sample)
        # What the function returns is what it scored, after any rounding of its own.
        scored = results.get("prev_sample")
        ordered = {key: results.get(key) for key in ("mean", "std", "log_prob")}
        add_tensors(sheet, ordered | {"prev_sample": given if scored is None else scored})
        write_step(sheet, name, plain_settings, {}, grad=output.requires_grad, drew=given is None)

    return after


def _tapped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        after = None if torch.compiler.is_compiling() else _before(name, function, args, kwargs)
        result = function(*args, **kwargs)
        if after is not None:
            after(result)
        return result

    step._paritycheck_tap = True  # type: ignore[attr-defined]
    return step


@guarded
def _wrap(capture: Capture, tap: str, module: ModuleType) -> None:
    *owners, name = tap.partition(":")[2].split(".")
    owner: Any = module
    for part in owners:
        owner = getattr(owner, part, None)
    function = getattr(owner, name, None)
    if not callable(function):
        if tap not in KNOWN_TAPS and module is not sys.modules["__main__"]:
            note(f"The tap {tap} was not set: {module.__name__} has no such function.")
        return
    capture.waiting_taps.discard(tap)
    if hasattr(function, "_paritycheck_tap"):
        return
    stored = inspect.getattr_static(owner, name, None)
    if isinstance(stored, staticmethod | classmethod):
        capture.patch(owner, name, type(stored)(_tapped(tap.replace(":", "."), stored.__func__)))
        return
    wrapper = _tapped(tap.replace(":", "."), function)
    capture.patch(owner, name, wrapper)
    _rebind(function, wrapper)
    capture.undo.callback(_rebind, wrapper, function)


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Reach the modules that have imported a function, or that define what the tapped one only passes on."""
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    spaces = [object.__getattribute__(module, "__dict__") for module in modules]
    # In a spawned child, the main script's functions see another dictionary than its module has.
    for names in (*spaces, getattr(inspect.unwrap(old), "__globals__", {})):
        names.update({alias: new for alias, value in list(names.items()) if value is old})


def tap_scripts(capture: Capture) -> None:
    """Wrap functions that no import announces: those of the main script, or of a file loaded by its path."""
    for tap in list(capture.waiting_taps):
        wanted = tap.partition(":")[0]
        main = sys.modules["__main__"]
        if wanted in (
            "__main__",
            Path(getattr(main, "__file__", None) or "").stem,
            getattr(main.__spec__, "name", None),
        ):
            _wrap(capture, tap, main)
        elif wanted in sys.modules and not getattr(sys.modules[wanted].__spec__, "_initializing", False):
            _wrap(capture, tap, sys.modules[wanted])


def install(capture: Capture, taps: tuple[str, ...]) -> None:
    capture.waiting_taps.update(taps)
    for tap in dict.fromkeys((*taps, *KNOWN_TAPS)):
        if not tap.startswith("__main__:"):
            capture.imports.when_imported(tap.partition(":")[0], functools.partial(_wrap, capture, tap))
