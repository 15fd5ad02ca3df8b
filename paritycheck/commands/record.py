"""paritycheck record."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck.commands import options
from paritycheck.commands.compare import print_report
from paritycheck.commands.console import progress, say
from paritycheck.report.text import printable

if TYPE_CHECKING:
    from paritycheck.policy import Options


@options.judges
def record(
    standard: Annotated[Path, options.path_option("--standard", metavar="FILE", text="The standard to write.")],
    dumps: Annotated[list[Path] | None, options.path_argument("DIR", "A run's dump.")] = None,
    metrics: Annotated[
        list[Path] | None,
        options.repeated(
            "--metrics", metavar="JSONL", text="A run's metric stream; by default its dump's metrics.jsonl."
        ),
    ] = None,
    metric_globs: options.MetricGlobs = None,
    *,
    policy: "Options",
    verbose: options.Verbose = False,
    allow_mismatch: Annotated[bool, typer.Option("--allow-mismatch", help="Record a run that fails parity.")] = False,
) -> None:
    """Record a standard that later runs must reproduce.

    Give a dump for each run. Several runs must repeat one another. The standard keeps its waivers, its tolerances,
    what it accepts, and its records of other hardware and library classes.
    """
    from paritycheck.api.record import record

    with progress() as meter:
        recording = record(
            *dumps or (),
            standard=standard,
            metrics=metrics,
            metric_globs=metric_globs or (),
            allow_mismatch=allow_mismatch,
            **policy,
            progress=meter,
        )
    for result in recording.results if verbose else ():
        print_report(result, verbose)
    state = "new" if recording.created else "old -> new" if recording.changes else "nothing changed"
    for line in (f"Recorded {standard} ({state})", *(f"  {change}" for change in recording.changes)):
        print(printable(line))
    for warning in recording.warnings:
        say(f"warning: {warning}")
