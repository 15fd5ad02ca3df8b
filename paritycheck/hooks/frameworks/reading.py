"""Read a step function's arguments and results, as its entry describes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump.schema import Scalar
from paritycheck.hooks.frameworks.entries import ARGUMENTS, RESULTS, Step
from paritycheck.hooks.tensors.nested import scalar

_SETTINGS = ("sde_type", "log_prob_no_const", "guidance_scale", "noise_level")


def _several(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


def sources(step: Step, ours: str) -> tuple[str, ...]:
    return _several(step.arguments.get(ours, ARGUMENTS[ours]))


def read_arguments(step: Step, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Everything in ARGUMENTS, with None for what the call does not have."""
    roots = {**arguments, "*": next((value for value in arguments.values() if hasattr(value, "sigmas")), None)}

    def follow(path: str) -> Any:
        root, *attributes = path.split(".")
        value = roots.get(root)
        for attribute in attributes:
            value = value.get(attribute) if isinstance(value, Mapping) else getattr(value, attribute, None)
        return value

    return {ours: next((v for v in map(follow, sources(step, ours)) if v is not None), None) for ours in ARGUMENTS}


def read_settings(step: Step, known: Mapping[str, Any]) -> dict[str, Scalar]:
    settings = {name: known[name] for name in _SETTINGS}
    if isinstance(level := settings["noise_level"], Tensor) and level.numel() == 1:
        settings["noise_level"] = float(level)
    if step.sde_types:
        settings["sde_type"] = step.sde_types.get(str(settings["sde_type"]))
    return {name: plain for name, value in settings.items() if (plain := scalar(value)) is not None}


def read_schedule(step: Step, known: Mapping[str, Any], batch: int) -> dict[str, Any]:
    """The sigma table, and each row's sigma and next sigma where the arguments settle them."""
    found = {"sigma": known["sigma"], "sigma_next": known["sigma_next"]}
    if known["timestep"] is not None and known["timestep_next"] is not None:
        scale = step.timestep_scale
        found = {"sigma": known["timestep"] / scale, "sigma_next": known["timestep_next"] / scale}
    if known["sigmas"] is None:
        return found
    found["sigmas"] = table = torch.as_tensor(known["sigmas"]).detach().cpu()
    places = _places(known)
    if places is None or places.is_floating_point() or len(places) not in (1, batch) or table.dim() != 1:
        return found
    if int(places.min()) >= 0 and int(places.max()) + 1 < len(table):
        looked_up = {"sigma": table[places.long()], "sigma_next": table[places.long() + 1]}
        found |= {name: value for name, value in looked_up.items() if found[name] is None}
    return found


def _places(known: Mapping[str, Any]) -> Tensor | None:
    index = known["counter"] if known["steps"] is None and known["timestep"] is None else known["steps"]
    if isinstance(index, Tensor | int | list | tuple):
        return torch.as_tensor(index).cpu().reshape(-1)
    if known["timestep"] is None or known["timesteps"] is None:
        return None
    wanted = torch.as_tensor(known["timestep"]).detach().cpu().reshape(-1, 1)
    hits = wanted == torch.as_tensor(known["timesteps"]).cpu().reshape(1, -1)
    return hits.int().argmax(1) if bool((hits.sum(1) == 1).all()) else None


def _has_names(result: Any) -> bool:
    return isinstance(result, Mapping) or hasattr(result, "_fields") or hasattr(result, "__dataclass_fields__")


def _field(result: Any, field: str | int) -> Any:
    if isinstance(field, str):
        if isinstance(result, Mapping):
            return result.get(field)
        # A bare tensor has methods called mean and std.
        return None if isinstance(result, Tensor) else getattr(result, field, None)
    items = result if isinstance(result, tuple | list) else () if _has_names(result) else (result,)
    return items[field] if field < len(items) else None


def read_results(step: Step, result: Any, sample: Tensor) -> dict[str, Any]:
    if not (step.results or _has_names(result)):
        return _by_shape(result, sample)
    fields = {ours: _several(theirs) for ours, theirs in (step.results or RESULTS).items()}
    return {
        ours: next((value for field in theirs if (value := _field(result, field)) is not None), None)
        for ours, theirs in fields.items()
    }


def _by_shape(result: Any, sample: Tensor) -> dict[str, Any]:
    """flow_grpo's order, as far as the shapes bear it out."""
    items = list(result) if isinstance(result, tuple | list) else [result]
    if len(items) >= 4 and getattr(items[0], "shape", None) == getattr(items[2], "shape", None) == sample.shape:
        return dict(zip(RESULTS, items, strict=False))
    tensors = [item for item in items if isinstance(item, Tensor)]
    latents = [tensor for tensor in tensors if tensor.shape == sample.shape]
    numbers = [tensor for tensor in tensors if tensor.shape != sample.shape and tensor.numel() in (1, len(sample))]
    found = dict(zip(("log_prob", "std"), numbers, strict=False))
    if len(latents) == 1:
        # A latent that comes first is the next one; after the log-prob it is the mean.
        return found | {"prev_sample" if tensors[0] is latents[0] else "mean": latents[0]}
    return found | dict(zip(("prev_sample", "mean"), latents, strict=False))
