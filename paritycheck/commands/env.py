"""`paritycheck env`: the variables that capture processes which `dump` cannot start."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from paritycheck.commands.capture_options import capture_options, checked_capture, with_folder
from paritycheck.commands.console import say


@click.command(short_help="Print the environment that captures a running cluster.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["shell", "ray"]),
    help="Shell exports, or a Ray runtime_env. [default: both, the second as a comment]",
)
@capture_options
def env(form: str | None, out: Path | None, **options: Any) -> None:
    """Make a dump's folder, and print the environment that captures into it, for a cluster that is already running."""
    from paritycheck.hooks.boot.launch import environment

    capture = with_folder(checked_capture(**options), out)
    variables = environment(capture)
    runtime_env = json.dumps({"env_vars": variables})
    if form == "ray":
        print(runtime_env)
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
    if form is None:
        print(f"# As a Ray runtime_env:\n# {runtime_env}")
    say(f"Processes with this environment capture into {capture.out}.")
