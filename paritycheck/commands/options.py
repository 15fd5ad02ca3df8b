"""Kinds of option, and those that several commands share. Each is declared once, as an annotated type."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from paritycheck.result import DEFAULT_CLIP_RANGE


class Command(TyperCommand):
    """Newer releases of typer put an argument's Python type, such as <list[Path]>, in the help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for parameter in self.params:
            if parameter.param_type_name == "argument":
                vars(parameter)["display_type_rich"] = lambda ctx: None
        super().format_options(ctx, formatter)


def path_option(*flags: str, metavar: str, text: str) -> Any:
    # Each reader says itself what is wrong with a path, and what to do.
    return typer.Option(*flags, metavar=metavar, help=text, readable=False, show_default=False)


def path_argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, readable=False, show_default=False)


def repeated(flag: str, *, metavar: str, text: str) -> Any:
    return path_option(flag, metavar=metavar, text=f"{text} May be repeated.")


Overrides = Annotated[list[str] | None, repeated("--set", metavar="KEY=VALUE", text="Change a recipe's key.")]

# What a run is judged by.
ConfigFile = Annotated[
    Path | None, path_option("--config", metavar="TOML", text="Waivers, and tolerances for metrics.")
]
MetricGlobs = Annotated[list[str] | None, repeated("--metric", metavar="GLOB", text="Take only these metrics.")]
Stream = Annotated[
    Path | None,
    path_option("--metrics", metavar="JSONL", text="The run's metric stream; by default the dump's metrics.jsonl."),
]
StandardFile = Annotated[
    Path | None, path_option("--standard", metavar="FILE", text="A standard that the run must meet.")
]
PortableOnly = Annotated[bool, typer.Option("--portable", help="Judge the standard's portable part alone.")]
ClipRange = Annotated[float, typer.Option("--clip-range", metavar="NUMBER", help="The trainer's clip range.")]
Accept = Annotated[
    list[str] | None,
    repeated("--accept", metavar="rounding|RULE", text="Let rounding pass, or one rule's findings."),
]
ReplayedModel = Annotated[
    str | None,
    typer.Option("--model", metavar="MODULE:CLASS", help="The model that --accept replays. [default: the dump's]"),
]
ReplayedWeights = Annotated[
    Path | None,
    path_option("--weights", metavar="PATH", text="The checkpoint that --accept reads. [default: the run's]"),
]
ReplayDevice = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="Where --accept replays. [default: an idle GPU]")
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on any warning too.")]

# By their names in `paritycheck.policy.Options`, each with its default.
_POLICY: dict[str, tuple[object, object]] = {
    "config": (ConfigFile, None),
    "clip_range": (ClipRange, DEFAULT_CLIP_RANGE),
    "accept": (Accept, None),
    "model": (ReplayedModel, None),
    "weights": (ReplayedWeights, None),
    "device": (ReplayDevice, None),
    "strict": (Strict, False),
}


def judges(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that all judging shares. It gets those that were given in its parameter `policy`."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name, (_, default) in _POLICY.items() if (value := arguments.pop(name)) != default}
        command(policy=given, **arguments)

    signature = inspect.signature(command)
    own = signature.parameters["policy"]
    flags = [own.replace(name=name, annotation=kind, default=default) for name, (kind, default) in _POLICY.items()]
    parameters = [each for old in signature.parameters.values() for each in (flags if old is own else [old])]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


# The reports.
Verbose = Annotated[bool, typer.Option("--verbose", help="Print the full evidence.")]
JsonFile = Annotated[Path | None, path_option("--json", metavar="FILE", text="Write the result as JSON; - is stdout.")]
MarkdownFile = Annotated[Path | None, path_option("--markdown", metavar="FILE", text="Write a Markdown summary.")]
JunitFile = Annotated[Path | None, path_option("--junit", metavar="FILE", text="Write JUnit XML.")]
HtmlFile = Annotated[Path | None, path_option("--html", metavar="FILE", text="Write one offline HTML page.")]
