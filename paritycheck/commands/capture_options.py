"""The options that `dump` and `env` share."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from paritycheck.commands.console import say
from paritycheck.commands.options import path_option, repeated

if TYPE_CHECKING:
    from paritycheck.hooks.boot.settings import Settings

Out = Annotated[Path | None, path_option("--out", metavar="DIR", text="A new folder. [default: one under dumps/]")]
Side = Annotated[
    Literal["train", "rollout"] | None, typer.Option("--side", help="The side of every call. [default: inferred]")
]
Values = Annotated[
    Literal["boundary", "sample", "all"],
    typer.Option(
        "--values",
        help="Keep inputs, outputs and a few tokens; also the weights; or every value.",
    ),
]
Taps = Annotated[
    list[str] | None, repeated("--tap", metavar="MODULE:FUNCTION", text="Record a trainer's step function.")
]
Models = Annotated[list[str] | None, repeated("--model", metavar="CLASS", text="Capture this class, and no other DiT.")]
Roles = Annotated[
    list[str] | None,
    repeated("--role", metavar="ARGUMENT=ROLE", text="Name the latent or the timestep, where `compare` asks for it."),
]
Sites = Annotated[
    list[str] | None, repeated("--sites", metavar="GLOB", text="Record only these modules and the boundary.")
]
Ops = Annotated[list[str] | None, repeated("--ops", metavar="SITE", text="Record the operators within this module.")]
Rows = Annotated[
    float, typer.Option("--rows", metavar="SHARE", help="Keep this share of rows, the same on both sides.")
]
Budget = Annotated[
    str | None,
    typer.Option("--budget", metavar="SIZE", help="The most that a run writes. [default: 8GiB; 64GiB for a sample]"),
]
NoLoss = Annotated[bool, typer.Option("--no-loss", help="Do not look into backward passes and optimizer steps.")]
Every = Annotated[
    int | None,
    typer.Option("--every", metavar="N", help="Capture the first two rollouts, then one rollout's work in every N."),
]
Keep = Annotated[
    int | None, typer.Option("--keep", metavar="K", help="Let `watch` delete all but the last K windows that passed.")
]


def checked_capture(budget: str | None, **options: Any) -> "Settings":
    """A capture with no folder yet, so that a mistake in the options leaves none behind."""
    from paritycheck.hooks.boot.settings import Settings, budget_of
    from paritycheck.hooks.frameworks.entries import users_entries

    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in options.items() if value is not None
    }
    given["frameworks"] = users_entries()
    return Settings(out="", budget=budget_of(budget, options["values"]), **given)


def with_folder(capture: "Settings", out: Path | None) -> "Settings":
    from paritycheck.hooks.boot.launch import prepare

    folder = prepare(out)
    if capture.keep:
        say(f"Only windows that have passed are dropped. Judge them with: paritycheck watch {shlex.quote(str(folder))}")
    return replace(capture, out=str(folder))
