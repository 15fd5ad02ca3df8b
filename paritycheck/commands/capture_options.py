"""The options that `dump` and `env` share."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paritycheck.commands.options import path_option, repeated
from paritycheck.errors import InputError

if TYPE_CHECKING:
    from paritycheck.hooks.boot.settings import Settings

# All but the first are named as the fields of Settings.
_OPTIONS = (
    path_option("--out", metavar="DIR", text="A new folder. [default: one under dumps/]"),
    click.option("--side", type=click.Choice(["train", "rollout"]), help="The side of every call. [default: inferred]"),
    click.option(
        "--values",
        type=click.Choice(["boundary", "all"]),
        default="boundary",
        help="Whose values to keep. Digests are kept for every site.",
    ),
    repeated("--tap", "taps", metavar="MODULE:FUNCTION", text="Record a trainer's step function."),
    repeated("--model", "models", metavar="CLASS", text="Settings this class, and no other DiT."),
    repeated("--sites", metavar="GLOB", text="Record only these modules and the boundary."),
    repeated("--ops", metavar="SITE", text="Record the operators within this module."),
    click.option("--rows", default=1.0, metavar="SHARE", help="Keep this share of rows, the same on both sides."),
    click.option("--budget", default="8GiB", metavar="SIZE", help="The most to write on one host."),
)


def capture_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise InputError(f"--budget {text!r} is not a size. Give bytes, or a size such as 500MB or 2GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def checked_capture(budget: str, **options: Any) -> "Settings":
    """A capture with no folder yet, so that a mistake in the options leaves none behind."""
    from paritycheck.hooks.boot.settings import Settings

    return Settings(out="", budget=parse_size(budget), **options)


def with_folder(capture: "Settings", out: Path | None) -> "Settings":
    from paritycheck.hooks.boot.launch import prepare

    return replace(capture, out=str(prepare(out)))
