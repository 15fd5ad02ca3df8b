"""What an entry of the frameworks' table holds, and the entries that users add from TOML files."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from paritycheck.errors import InputError
from paritycheck.hooks.frameworks.table import TABLE
from paritycheck.textfiles import convert, read_toml, refuse_newer, unknown_key

FILES_VARIABLE = "PARITYCHECK_FRAMEWORKS"
FORMAT_VERSION = 1
# The entries travel in one environment variable, of which Linux allows 128 KiB.
_MAX_BYTES = 32 << 10

# Our name for each thing that a step is given, and the names that trainers usually give it.
ARGUMENTS: Mapping[str, tuple[str, ...]] = {
    "sample": ("sample", "latents", "latent", "x_t", "xt", "x"),
    "model_output": ("model_output", "noise_pred", "velocity", "v_pred", "v"),
    "prev_sample": ("prev_sample", "next_sample", "next_latents", "next_latent", "prev_latents", "x_next"),
    "sigma": ("sigma", "current_sigma"),
    "sigma_next": ("sigma_next", "next_sigma", "sigma_prev"),
    # The whole schedule. `*` is the first argument that has sigmas, which is the scheduler.
    "sigmas": ("sigmas", "*.sigmas"),
    "timesteps": ("*.timesteps",),
    # Where in the schedule the step is, in order of preference. `counter` is the scheduler's own count of its steps.
    "steps": ("steps", "step", "step_index", "step_indices", "index"),
    "timestep": ("timestep", "timesteps", "t"),
    "counter": (),
    "timestep_next": (),
    "sde_type": ("sde_type",),
    "log_prob_no_const": ("log_prob_no_const",),
    "guidance_scale": ("guidance_scale",),
    "noise_level": ("noise_level", "eta"),
}
RESULTS: Mapping[str, tuple[str, ...]] = {
    "prev_sample": ARGUMENTS["prev_sample"],
    "log_prob": ("log_prob", "log_probs", "logprob"),
    "mean": ("prev_sample_mean", "mean"),
    "std": ("std_dev_t", "std", "noise_std_dev"),
}

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
Dotted = Annotated[str, Meta(pattern=rf"^{_DOTTED}\Z")]
# A field's name, or a place in a tuple.
Field = Dotted | Annotated[int, Meta(ge=0, le=99)]


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A step function. Where several sources are listed for one thing, the first that is not None counts."""

    function: Annotated[str, Meta(pattern=rf"^{_DOTTED}:{_DOTTED}\Z")]
    # A function that lacks one of these is another function of the same name.
    parameters: tuple[Dotted, ...] = ()
    # An argument, or an attribute of one. What is not listed is looked for under the names in ARGUMENTS.
    arguments: dict[str, Dotted | tuple[Dotted, ...]] = {}
    # With none listed, results are known by the names in RESULTS, or by their shapes.
    results: dict[str, Field | tuple[Field, ...]] = {}
    # Its names for the types of step, and ours. With some listed, any other type is not recorded.
    sde_types: dict[str, str] = {}
    # Where it is given `timestep_next`, its sigmas are the two timesteps over this.
    timestep_scale: Annotated[float, Meta(gt=0, le=1e9)] = 1.0
    # For an argument that lists the results to return: those to add to it, and take out of the result again.
    requests: dict[Dotted, tuple[Dotted, ...]] = {}


class Framework(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Literal[1] = 1
    name: Annotated[str, Meta(min_length=1, max_length=100)]
    # Globs. The framework is running if one of these modules is imported.
    modules: tuple[str, ...] = ()
    # The framework that is not running when this one is, though their modules have the same names.
    replaces: str | None = None
    # Qualified names of DiT classes that would not be discovered otherwise.
    models: tuple[Dotted, ...] = ()
    steps: tuple[Step, ...] = ()


def frameworks(added: Iterable[Mapping[str, Any]]) -> tuple[Framework, ...]:
    """The users' entries come first, so that theirs is the one used for a function that both name."""
    return msgspec.convert((*added, *TABLE), tuple[Framework, ...])


def users_entries() -> tuple[dict[str, Any], ...]:
    """The files that the environment names, checked, as plain data for the settings."""
    paths = filter(None, os.environ.get(FILES_VARIABLE, "").split(os.pathsep))
    entries = tuple(msgspec.to_builtins(_read(Path(path))) for path in paths)
    if len(msgspec.json.encode(entries)) > _MAX_BYTES:
        raise InputError(f"{FILES_VARIABLE}: its files hold more than {_MAX_BYTES >> 10} KiB of entries. Give fewer.")
    return entries


def _read(path: Path) -> Framework:
    table = read_toml(path)
    refuse_newer(table, path, FORMAT_VERSION)
    _refuse_unknown(path, table, Framework.__struct_fields__)
    given = table.get("steps")
    for step in given if isinstance(given, list) else ():
        _refuse_unknown(path, step, Step.__struct_fields__)
    framework = convert(table, Framework, path, "Mend that field; docs/stacks.md describes them.")
    for step in framework.steps:
        _refuse_unknown(path, step.arguments, tuple(ARGUMENTS))
        _refuse_unknown(path, step.results, tuple(RESULTS))
    if not (framework.steps or framework.models):
        raise InputError(f"{path}: names no step and no model. Add a [[steps]] table with a `function`.")
    # By default a framework is running when a package that holds one of its steps is imported.
    packages = dict.fromkeys(step.function.partition(":")[0].partition(".")[0] for step in framework.steps)
    return msgspec.structs.replace(framework, modules=framework.modules or tuple(packages))


def _refuse_unknown(path: Path, table: object, known: tuple[str, ...]) -> None:
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            raise unknown_key(str(path), key, known)
