"""The known families: the built-in ones, those of installed packages, and those of the user's files."""

import os
from collections.abc import Mapping
from functools import cache

from paritycheck.errors import InputError
from paritycheck.families.family import Family
from paritycheck.families.flux import FLUX
from paritycheck.families.ltx2 import LTX2
from paritycheck.families.qwen_image import QWEN_IMAGE
from paritycheck.families.sd3 import SD3
from paritycheck.families.wan import WAN

ENTRY_POINTS = "paritycheck.families"
FILES_VARIABLE = "PARITYCHECK_FAMILIES"
_BUILT_IN = (SD3, LTX2, QWEN_IMAGE, WAN, FLUX)


def families() -> Mapping[str, Family]:
    return _load(os.environ.get(FILES_VARIABLE, ""))


def family_named(name: str) -> Family:
    known = families()
    if name not in known:
        raise InputError(f"There is no family named {name!r}. Choose one of {', '.join(known)}.")
    return known[name]


def family_of(qualified_class_name: str) -> Family | None:
    """The family that claims a DiT's class. A user's family wins over a built-in one."""
    name = qualified_class_name.rpartition(".")[2]
    return next((family for family in reversed(list(families().values())) if name in family.classes), None)


@cache
def _load(files: str) -> Mapping[str, Family]:
    from importlib.metadata import entry_points

    known = {family.name: family for family in _BUILT_IN}
    for entry in entry_points(group=ENTRY_POINTS):
        source = f"The entry point {entry.name} = {entry.value} in the group {ENTRY_POINTS}"
        try:
            family = entry.load()
        except Exception as error:
            raise InputError(f"{source} cannot be loaded: {error!r}. Repair or uninstall its package.") from error
        if not isinstance(family, Family):
            raise InputError(f"{source} is a {type(family).__name__}. Point it at a paritycheck.families.Family.")
        known.pop(family.name, None)
        known[family.name] = family
    for path in filter(None, files.split(os.pathsep)):
        from paritycheck.families.file import read_family

        family = read_family(path, known)
        known.pop(family.name, None)
        known[family.name] = family
    return known
