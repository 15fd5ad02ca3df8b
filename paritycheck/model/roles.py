"""Work out the roles of a call's inputs.

Shapes and dtypes say which roles an input can have, and the output says which inputs are denoised. A name only
chooses among those that are left.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from paritycheck.model.parts import fits
from paritycheck.model.view import ROLES, Batch, ModelView, Role

# What the user said with `--role`: an argument's name, and its role.
Stated = tuple[tuple[str, Role], ...]

_TIME = frozenset({"t", "ts", "time", "times", "sigma", "sigmas", "tau", "logsnr", "noise_level", "noise_labels"})
_EMBEDDED = frozenset({"cond", "emb", "embed", "embeds", "embedding", "embeddings", "proj"})
_POSITION = frozenset(
    {"ids", "pos", "position", "positions", "coords", "freqs", "rope", "rotary", "indices", "indexes", "seqlens"}
)
_CONDITION = frozenset({"encoder", "text", "txt", "prompt", "context", "ctx", "cap", "cond", "condition", "ref"})
_LATENT = ("hidden_states", "x", "x_t", "xt", "sample", "latent", "latents", "z", "z_t", "zt", "img", "vision_tokens")
# One number for each sample, and no time.
_SETTING = frozenset({"guidance", "cfg", "scale", "strength", "weight", "fps", "score", "drop", "size", "ratio"})
_LABEL = frozenset({"y", "label", "labels", "class", "classes", "id", "len", "lens", "length", "lengths", "style"})


class Described(NamedTuple):
    """An input or an output. Once the batch is known, the shape is one row's."""

    site: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_number(self) -> bool:
        return math.prod(self.shape) == 1 and self.dtype != "bool"


def argument_of(site: str) -> str:
    return site.partition(".")[2]


def _leaf(site: str) -> str:
    return site.rpartition(".")[2].partition("[")[0]


@lru_cache(maxsize=4096)
def _words(site: str) -> frozenset[str]:
    return frozenset(re.split(r"[\W_]+", argument_of(site).lower()))


@lru_cache(maxsize=4096)
def names_time(name: str) -> bool:
    """Whether an argument or a site is called as timesteps are. `timestep_cond` and `time_ids` are not."""
    leaf = _leaf(name).lower()
    words = set(leaf.split("_"))
    return (leaf in _TIME or "timestep" in leaf) and words.isdisjoint(_EMBEDDED | _POSITION) and "mask" not in leaf


def are_offsets(site: str) -> bool:
    """Whether it is an argument that is called as the bounds of packed sequences are."""
    return "." not in argument_of(site) and ("cu_" in site or "offsets" in site)


def stated_roles(given: Sequence[str]) -> Stated:
    """From ARGUMENT=ROLE. An argument may be named as its site is."""
    pairs = (text.removeprefix("input.").partition("=")[::2] for text in given)
    return tuple((name, role) for name, wanted in pairs for role in ROLES if role == wanted)


def stated_role(site: str, stated: Stated) -> Role | None:
    argument = argument_of(site)
    return next((role for name, role in stated if name in (argument, argument.partition("[")[0])), None)


@lru_cache(maxsize=4096)
def named_role(one: Described, stated: Stated = ()) -> Role | None:
    """The role that the user gave it, or that its name leaves no doubt of."""
    if role := stated_role(one.site, stated):
        return role
    if "mask" in one.site:
        return "mask"
    if not _words(one.site).isdisjoint(_POSITION):
        return "position"
    return "timestep" if names_time(one.site) and one.dtype != "bool" else None


@lru_cache(maxsize=1024)
def find_latent(inputs: tuple[Described, ...], stated: Stated = ()) -> int | None:
    """The place of the input that is denoised. Without a telling name, it is the first with the most axes."""
    roles = [named_role(one, stated) for one in inputs]
    if "latent" in roles:
        return roles.index("latent")
    floating = [place for place, one in enumerate(inputs) if one.is_float and one.shape]

    def unlikeness(place: int) -> tuple[bool, int, bool, int]:
        one = inputs[place]
        rank = _LATENT.index(leaf) if (leaf := _leaf(one.site)) in _LATENT else len(_LATENT)
        is_condition = not _words(one.site).isdisjoint(_CONDITION)
        return roles[place] is not None, len(_LATENT) if is_condition else rank, is_condition, -len(one.shape)

    return min(floating, key=unlikeness, default=None)


def possible_timesteps(inputs: Sequence[Described], stated: Stated = ()) -> list[Described]:
    """Those that are named so, or else the inputs with one number for each sample that are not named otherwise."""
    roles = {one: named_role(one, stated) for one in inputs}
    if named := [one for one in inputs if roles[one] == "timestep"]:
        return sorted(named, key=lambda one: not stated_role(one.site, stated))
    numbers = [one for one in inputs if one.is_number and roles[one] is None]
    return [one for one in numbers if _words(one.site).isdisjoint(_SETTING | _LABEL)]


@lru_cache(maxsize=1024)
def view_of(
    inputs: tuple[Described, ...],
    outputs: tuple[Described, ...],
    stated: Stated = (),
    batch: Batch = "first",
    cut: tuple[str, ...] = (),
) -> ModelView:
    """`inputs` has the latent first."""
    if not inputs:
        return ModelView()
    latent, others = inputs[0], inputs[1:]
    roles = {one: named_role(one, stated) for one in others}
    free = [one for one in others if roles[one] is None and one.is_float and not one.is_number]
    further = [one for one in others if roles[one] == "latent" or (one in free and _is_denoised(one, outputs[1:]))]
    times = possible_timesteps(others, stated)
    open_role: Role | None = None
    candidates: list[Described] = []
    if len(times) > 1 and roles[times[0]] is None:
        open_role, candidates, times = "timestep", times, []
    elif _leaf(latent.site) not in _LATENT and not stated_role(latent.site, stated):
        fitting = [one for one in (latent, *free) if any(fits(output.shape, one.shape) for output in outputs[:1])]
        if fitting and latent not in fitting:
            open_role, candidates = "latent", fitting
    return ModelView(
        batch=batch,
        latents=tuple(one.site for one in (latent, *further)),
        timesteps=tuple(one.site for one in times),
        masks=tuple(one.site for one in others if roles[one] == "mask"),
        positions=tuple(one.site for one in others if roles[one] == "position"),
        cut=cut,
        open_role=open_role,
        candidates=tuple(one.site for one in candidates),
    )


def open_role_text(view: ModelView) -> str:
    names = [argument_of(site) for site in view.candidates]
    which = f"which of {', '.join(names)} is the" if len(names) > 1 else f"whether {names[0]} is the"
    return (
        f"The calls do not show {which} model's {view.open_role}. Capture again with that input's name, as in "
        f"--role {names[0]}={view.open_role}"
    )


def _is_denoised(one: Described, outputs: Sequence[Described]) -> bool:
    return _words(one.site).isdisjoint(_CONDITION) and any(output.shape == one.shape for output in outputs)


def denoises(inputs: Sequence[Described], outputs: Sequence[Described]) -> bool:
    """Whether the model gave a prediction for one of its inputs, and not features, an image or a score."""
    # A ControlNet gives several residuals of one shape.
    if len(outputs) > 2 and len({output.shape for output in outputs[:2]}) == 1:
        return False
    taken = [one for one in inputs if one.is_float and not one.is_number and named_role(one) is None]
    return any(output.is_float and fits(output.shape, one.shape) for output in outputs for one in taken)
