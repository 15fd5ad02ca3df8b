"""paritycheck record."""

from pathlib import Path
from typing import Any

import click

from paritycheck.commands import options as options_module
from paritycheck.commands.console import progress, say
from paritycheck.report.text import printable


@click.command(short_help="Record a standard that later runs must reproduce.")
@click.argument("dumps", nargs=-1, type=options_module.PATH, metavar="[DIR]...")
@options_module.path_option("--standard", required=True, metavar="FILE", text="The standard to write.")
@options_module.repeated(
    "--metrics",
    type=options_module.PATH,
    metavar="JSONL",
    text="A run's metric stream; by default its dump's metrics.jsonl.",
)
@options_module.metric_globs
@options_module.config
@click.option("--allow-mismatch", is_flag=True, help="Record a run that fails parity.")
def record(dumps: tuple[Path, ...], standard: Path, metrics: tuple[Path, ...], **options: Any) -> None:
    """Record a standard that later runs must reproduce.

    Give a dump for each run. Several runs must repeat one another. The standard keeps its waivers, its tolerances
    and its records of other hardware and library classes.
    """
    from paritycheck.api import compare

    with progress() as meter:
        recording = compare.record(dumps, metrics, standard, progress=meter, **options)
    state = "new" if recording.created else "old -> new" if recording.changes else "nothing changed"
    for line in (f"Recorded {standard} ({state})", *(f"  {change}" for change in recording.changes)):
        print(printable(line))
    for warning in recording.warnings:
        say(f"warning: {warning}")
