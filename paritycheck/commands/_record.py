"""paritycheck record."""

from pathlib import Path
from typing import Any

import click

from paritycheck.commands import _options
from paritycheck.commands._console import progress, say
from paritycheck.report._text import printable


@click.command(short_help="Record a standard that later runs must reproduce.")
@click.argument("dumps", nargs=-1, type=_options.PATH, metavar="[DIR]...")
@_options.path_option("--standard", required=True, metavar="FILE", text="The standard to write.")
@_options.repeated(
    "--metrics", type=_options.PATH, metavar="JSONL", text="A run's metric stream; by default its dump's metrics.jsonl."
)
@_options.metric_globs
@_options.config
@click.option("--allow-mismatch", is_flag=True, help="Record a run that fails parity.")
def record(dumps: tuple[Path, ...], standard: Path, metrics: tuple[Path, ...], **options: Any) -> None:
    """Record a standard that later runs must reproduce.

    Give a dump for each run. Several runs must repeat one another. The standard keeps its waivers, its tolerances
    and its records of other hardware and library classes.
    """
    from paritycheck import _api

    with progress() as meter:
        recording = _api.record(dumps, metrics, standard, progress=meter, **options)
    state = "new" if recording.created else "old -> new" if recording.changes else "nothing changed"
    for line in (f"Recorded {standard} ({state})", *(f"  {change}" for change in recording.changes)):
        print(printable(line))
    for warning in recording.warnings:
        say(f"warning: {warning}")
