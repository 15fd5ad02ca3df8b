"""`paritycheck env`: the variables that capture processes which `dump` cannot start."""

import json
import shlex
from typing import Annotated, Literal

import typer

from paritycheck.commands import capture_options
from paritycheck.commands.capture_options import checked_capture, with_folder
from paritycheck.commands.console import say


def env(
    form: Annotated[
        Literal["shell", "ray", "json"] | None,
        typer.Option(
            "--format",
            help="Shell exports, a Ray runtime_env, or a flat JSON object, as miles' --extra-env-vars takes. "
            "[default: shell, with ray as a comment]",
        ),
    ] = None,
    out: capture_options.Out = None,
    side: capture_options.Side = None,
    values: capture_options.Values = "boundary",
    taps: capture_options.Taps = None,
    models: capture_options.Models = None,
    roles: capture_options.Roles = None,
    sites: capture_options.Sites = None,
    ops: capture_options.Ops = None,
    rows: capture_options.Rows = 1.0,
    budget: capture_options.Budget = None,
    no_loss: capture_options.NoLoss = False,
    every: capture_options.Every = None,
    keep: capture_options.Keep = None,
) -> None:
    """Make a dump's folder, and print the environment that captures into it, for a cluster that is already running."""
    from paritycheck.hooks.boot.launch import environment

    capture = checked_capture(
        budget,
        side=side,
        values=values,
        taps=taps,
        models=models,
        roles=roles,
        sites=sites,
        ops=ops,
        rows=rows,
        loss=not no_loss,
        every=every,
        keep=keep,
    )
    capture = with_folder(capture, out)
    variables = environment(capture)
    runtime_env = json.dumps({"env_vars": variables})
    if form == "ray":
        print(runtime_env)
    elif form == "json":
        print(json.dumps(variables))
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
    if form is None:
        print(f"# As a Ray runtime_env:\n# {runtime_env}")
    say(f"Processes with this environment capture into {capture.out}.")
