"""`paritycheck env`: the variables that capture processes which `dump` cannot start."""

import json
import shlex
from enum import StrEnum
from typing import Annotated

import typer

from paritycheck.commands import _capture_options as options
from paritycheck.commands._console import say


class Form(StrEnum):
    shell = "shell"
    ray = "ray"


def env(
    form: Annotated[
        Form | None,
        typer.Option("--format", help="Shell exports, or a Ray runtime_env. [default: both, the second as a comment]"),
    ] = None,
    out: options.OutOption = None,
    side: options.SideOption = None,
    values: options.ValuesOption = options.Values.boundary,
    tap: options.TapOption = None,
    model: options.ModelOption = None,
    sites: options.SitesOption = None,
    ops: options.OpsOption = None,
    rows: options.RowsOption = 1.0,
    budget: options.BudgetOption = options.DEFAULT_BUDGET,
) -> None:
    """Make a dump's folder, and print the environment that captures into it, for a cluster that is already running."""
    from paritycheck.hooks._launch import environment

    capture = options.with_folder(options.checked_capture(side, values, tap, model, sites, ops, rows, budget), out)
    variables = environment(capture)
    runtime_env = json.dumps({"env_vars": variables})
    if form is Form.ray:
        print(runtime_env)
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
    if form is None:
        print(f"# As a Ray runtime_env:\n# {runtime_env}")
    say(f"Processes with this environment capture into {capture.out}.")
