"""A family from a TOML file. The file is data: it can borrow another family's code, and names none of its own."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from paritycheck.errors import InputError
from paritycheck.families.family import Family, Implementation
from paritycheck.textfiles import read_toml, refuse_newer, unknown_key

FORMAT_VERSION = 1

PolicyKey = Literal["latents", "cond", "timestep"]
PolicyValue = Literal["none", "default", "fp32", "bf16", "fp16"]
Described = TypeVar("Described", bound=Implementation)


class _File(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: str
    base: str | None = None
    classes: tuple[str, ...] = ()
    policy: dict[PolicyKey, PolicyValue] = {}
    autocast: bool | None = None
    renames: tuple[tuple[str, str], ...] = ()
    incomparable: tuple[str, ...] = ()
    input_scales: dict[str, Annotated[float, Meta(gt=0, le=1e30)]] = {}
    recipe: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"its name, {self.name[:100]!r}, may hold only letters, digits, dots and dashes")


def read_family(path: str, known: Mapping[str, Family]) -> Family:
    table = read_toml(Path(path))
    refuse_newer(table, Path(path), FORMAT_VERSION)
    for key in table:
        if key not in _File.__struct_fields__:
            raise unknown_key(path, key, _File.__struct_fields__)
    try:
        given = msgspec.convert(table, _File)
        for pattern, replacement in given.renames:
            re.sub(pattern, replacement, "")
    except (msgspec.ValidationError, re.error, IndexError) as error:
        raise InputError(f"{path} is not a valid family: {error}. Correct the file.") from error
    if given.base is not None and given.base not in known:
        raise InputError(f"{path}: the base {given.base!r} is not a family. Choose one of {', '.join(known)}.")
    base = known[given.base] if given.base else Family(name=given.name, classes=())
    if not (given.classes or base.classes):
        raise InputError(f"{path} names no DiT. List its class names under `classes`, or name a `base` family.")
    # What the file says holds on every engine, over what its base says of each.
    engines = {name: own and _extended(own, given) for name, own in base.engines.items()}
    classes = given.classes or base.classes
    return dataclasses.replace(_extended(base, given), name=given.name, classes=classes, engines=engines)


def _extended(base: Described, given: _File) -> Described:
    return dataclasses.replace(
        base,
        policy={**base.policy, **{str(key): value for key, value in given.policy.items()}},
        autocast=base.autocast if given.autocast is None else given.autocast,
        renames=base.renames + given.renames,
        incomparable=base.incomparable + given.incomparable,
        input_scales={**base.input_scales, **given.input_scales},
        recipe=_merged(base.recipe, given.recipe or {}),
    )


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    tables = {key for key in over if isinstance(over[key], dict) and isinstance(base.get(key), dict)}
    return {**base, **over, **{key: {**base[key], **over[key]} for key in tables}}
