"""The options that `dump` and `env` share."""

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck._errors import InputError

if TYPE_CHECKING:
    from paritycheck.hooks._config import Capture


class Side(StrEnum):
    train = "train"
    rollout = "rollout"


class Values(StrEnum):
    boundary = "boundary"
    all = "all"


def _repeated(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{text} May be repeated.", show_default=False)


OutOption = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder. [default: one under dumps/]")]
SideOption = Annotated[Side | None, typer.Option(help="The side of every call. [default: inferred]")]
ValuesOption = Annotated[Values, typer.Option(help="Whose values to keep. Digests are kept for every site.")]
TapOption = Annotated[list[str] | None, _repeated("--tap", "MODULE:FUNCTION", "Record a trainer's step function.")]
ModelOption = Annotated[list[str] | None, _repeated("--model", "CLASS", "Capture this class, and no other DiT.")]
SitesOption = Annotated[list[str] | None, _repeated("--sites", "GLOB", "Record only these modules and the boundary.")]
OpsOption = Annotated[list[str] | None, _repeated("--ops", "SITE", "Record the operators within this module.")]
RowsOption = Annotated[float, typer.Option(metavar="SHARE", help="Keep this share of rows, the same on both sides.")]
BudgetOption = Annotated[str, typer.Option(metavar="SIZE", help="The most to write on one host.")]

DEFAULT_BUDGET = "8GiB"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise InputError(f"--budget {text!r} is not a size. Give bytes, or a size such as 500MB or 2GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def checked_capture(
    side: Side | None,
    values: Values,
    taps: Sequence[str] | None,
    models: Sequence[str] | None,
    sites: Sequence[str] | None,
    ops: Sequence[str] | None,
    rows: float,
    budget: str,
) -> "Capture":
    """A capture with no folder yet, so that a mistake in the options leaves none behind."""
    from paritycheck.hooks._config import Capture

    return Capture(
        out="",
        side=side.value if side else None,
        values=values.value,
        taps=tuple(taps or ()),
        models=tuple(models or ()),
        sites=tuple(sites or ()),
        rows=rows,
        budget=parse_size(budget),
        ops=tuple(ops or ()),
    )


def with_folder(capture: "Capture", out: Path | None) -> "Capture":
    from paritycheck.hooks._launch import prepare

    return replace(capture, out=str(prepare(out)))
