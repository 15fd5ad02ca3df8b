"""paritycheck record."""

from pathlib import Path
from typing import Annotated

import typer

from paritycheck.commands._console import progress, say
from paritycheck.commands._options import ConfigOption, MetricOption
from paritycheck.report._text import printable


def record(
    standard: Annotated[Path, typer.Option(metavar="FILE", help="The standard to write.")],
    dumps: Annotated[list[Path] | None, typer.Argument(metavar="[DIR]...", help="A dump for each run.")] = None,
    metrics: Annotated[
        list[Path] | None,
        typer.Option(metavar="JSONL", help="A metric stream for each run; by default the dump's metrics.jsonl."),
    ] = None,
    metric: MetricOption = None,
    config: ConfigOption = None,
    allow_mismatch: Annotated[bool, typer.Option("--allow-mismatch", help="Record a run that fails parity.")] = False,
) -> None:
    """Record a standard that later runs must reproduce.

    Several runs must repeat one another. The standard keeps its waivers, its tolerances and its records of other
    hardware and library classes.
    """
    from paritycheck import _api

    with progress() as meter:
        recording = _api.record(
            dumps or [],
            metrics or [],
            standard,
            config=config,
            metric_globs=metric or [],
            allow_mismatch=allow_mismatch,
            progress=meter,
        )
    state = "new" if recording.created else "old -> new" if recording.changes else "nothing changed"
    for line in (f"Recorded {standard} ({state})", *(f"  {change}" for change in recording.changes)):
        print(printable(line))
    for warning in recording.warnings:
        say(f"warning: {warning}")
