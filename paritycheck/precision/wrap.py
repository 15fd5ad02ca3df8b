"""Which modules FSDP2 wraps, and in which dtype each gathers its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from paritycheck.errors import InputError
from paritycheck.precision.dtypes import torch_dtype

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh

    Dtype = str | torch.dtype
    Rules = Mapping[str, Dtype] | Iterable[tuple[str, Dtype]]

_WRAPPERS = frozenset({"base_layer", "_checkpoint_wrapped_module", "_orig_mod"})
_PEFT_ROOT = ["base_model", "model"]


@dataclass(frozen=True)
class Unit:
    """One call of `fully_shard`. `path` is the module's name before any wrapper; the root's is empty."""

    path: str
    module: nn.Module
    dtype: torch.dtype


def plain_name(name: str) -> str:
    """A module's or parameter's name as it was before LoRA, checkpointing and compilation."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    return ".".join(parts[2:] if parts[:2] == _PEFT_ROOT else parts)


def gather_dtypes(model: nn.Module, dtype: Dtype, rules: Rules = ()) -> dict[str, torch.dtype]:
    """The dtype in which the forward sees each parameter, by the parameter's present name."""
    forward = torch_dtype(dtype)
    dtypes = {name: forward for name, _ in model.named_parameters(remove_duplicate=False)}
    lineages = {name: _lineage(plain_name(name)) for name in dtypes}
    for pattern, given in rules.items() if isinstance(rules, Mapping) else rules:
        matched = [name for name, lineage in lineages.items() if any(fnmatchcase(path, pattern) for path in lineage)]
        if not matched:
            raise InputError(
                f"The gather rule {pattern!r} matches no parameter and no module that has one. "
                f"Use names as they were before LoRA, such as {plain_name(next(reversed(dtypes), ''))!r}."
            )
        dtypes.update(dict.fromkeys(matched, forward if given == "default" else torch_dtype(given)))
    return dtypes


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def wrap_plan(
    model: nn.Module, dtype: Dtype, rules: Rules = (), *, blocks: Sequence[nn.Module] | None = None
) -> list[Unit]:
    """The units of a bare or PEFT-wrapped model, children before their parents and the root last.

    `rules` map glob patterns for parameters or modules to a dtype; later rules win. Each of `blocks` is a unit; by
    default they are the members of the DiT's own ModuleLists. FSDP2 has one dtype a unit, so a module that differs
    from what surrounds it is wrapped alone.
    """
    from torch import nn

    by_name = gather_dtypes(model, dtype, rules)
    dtypes = {weight: by_name[name] for name, weight in model.named_parameters()}
    # PEFT calls the DiT's `forward` directly, which skips FSDP2's hooks; so the DiT and its wrappers are one unit.
    shells = {module for name, module in model.named_modules() if plain_name(name) in ("", _PEFT_ROOT[0])}
    if blocks is None:
        lists = [child for shell in shells for child in shell.children() if isinstance(child, nn.ModuleList)]
        blocks = [block for members in lists for block in members]
    block_set = set(blocks)
    units: list[Unit] = []

    def callable_alone(module: nn.Module) -> bool:
        return module not in shells and type(module).forward is not nn.Module.forward

    def members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
        """The parameters that only this module can gather, and the children that could be units."""
        yield from ((prefix + name, weight) for name, weight in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            yield from [(prefix + name, child)] if callable_alone(child) else members(child, f"{prefix}{name}.")

    def visit(module: nn.Module, name: str, around: torch.dtype) -> None:
        held = list(members(module, f"{name}." if name else ""))
        inside = {dtypes[weight] for weight in module.parameters()}
        own = {dtypes[member] for _, member in held if isinstance(member, nn.Parameter)}
        if len(own) > 1:
            raise InputError(
                f"The gather rules give the parameters of {plain_name(name) or 'the DiT itself'} different dtypes, "
                "and FSDP2 gathers a module in one. Make the rule cover all of them."
            )
        here = next(iter(own or inside)) if own or len(inside) == 1 else around
        for path, member in held:
            if isinstance(member, nn.Module):
                visit(member, path, here)
        if module is model or (inside and (module in block_set or here != around)):
            units.append(Unit(plain_name(name), module, here))

    visit(model, "", torch_dtype(dtype))
    return units


def apply_fsdp2(
    model: nn.Module,
    dtype: Dtype,
    rules: Rules = (),
    *,
    mesh: DeviceMesh | None = None,
    master_dtype: Dtype = "fp32",
    reduce_dtype: Dtype = "fp32",
    blocks: Sequence[nn.Module] | None = None,
) -> list[Unit]:
    """Shard `model` in place by its wrap plan, and return the plan. Call it after checkpointing and PEFT.

    Buffers keep their dtype, and FSDP2 casts no input: that is the input policy's job.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    plan = wrap_plan(model, dtype, rules, blocks=blocks)
    master, reduce = torch_dtype(master_dtype), torch_dtype(reduce_dtype)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(master)
    for unit in plan:
        policy = MixedPrecisionPolicy(param_dtype=unit.dtype, reduce_dtype=reduce, cast_forward_inputs=False)
        fully_shard(unit.module, mesh=mesh, mp_policy=policy)
    return plan
