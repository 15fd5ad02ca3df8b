"""`paritycheck dump`: capture a recipe's paired run, or any command."""

import json
import math
import secrets
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paritycheck.commands import capture_options, options
from paritycheck.commands.capture_options import checked_capture, with_folder
from paritycheck.commands.console import progress, say
from paritycheck.errors import InputError
from paritycheck.files import write_whole
from paritycheck.private import program, shell_line

if TYPE_CHECKING:
    from paritycheck.hooks.boot.settings import Settings

DEFAULT_RECIPE = "sd3-fp16"
_COMMAND = "paritycheck.command"


class DumpCommand(options.Command):
    """The parser drops `--`, which is all that tells a command from a recipe."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            cut = args.index("--")
            args, ctx.meta[_COMMAND] = args[:cut], args[cut + 1 :]
        return super().parse_args(ctx, args)


def dump(
    context: typer.Context,
    recipe: Annotated[list[str] | None, typer.Argument(metavar="RECIPE | -- COMMAND", help="What to run.")] = None,
    overrides: options.Overrides = None,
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
    stop_after: Annotated[
        int | None, typer.Option("--stop-after", metavar="N", help="End the run cleanly after N windows.")
    ] = None,
) -> None:
    """Capture a recipe's paired run, or the DiT in every Python process that COMMAND starts.

    RECIPE is a TOML file or a built-in name, such as sd3-bf16 or wan-fp32. The default is sd3-fp16.

    Exits 0 when it captured, 2 when it captured nothing, and with COMMAND's own code when that fails.
    """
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
        every=1 if every is None and stop_after else every,
        keep=keep,
        stop_after=stop_after,
    )
    command = context.meta.get(_COMMAND)
    if command is None:
        if recipe and len(recipe) > 1:
            meant = shell_line(program(recipe))
            raise InputError(f"dump takes one recipe. To capture a command: paritycheck dump -- {meant}")
        if capture.side:
            raise InputError("a recipe runs both sides. Leave out --side, or give a command after --.")
        capture, code = _run_recipe(recipe[0] if recipe else DEFAULT_RECIPE, overrides or [], capture, out), 0
    else:
        if recipe or overrides:
            raise InputError("give a recipe with its --set options, or a command after --, but not both.")
        if not command:
            raise InputError("no command follows --. Give one, as in: paritycheck dump -- python train.py")
        if shutil.which(command[0]) is None:
            raise InputError(f"{command[0]}: no such program. Check its name and PATH; run a script as `python FILE`.")
        capture = with_folder(capture, out)
        _save_command(capture, command)
        code = _run_command(command, capture)
    _conclude(capture, code)


def _run_recipe(name: str, overrides: list[str], capture: "Settings", out: Path | None) -> "Settings":
    from paritycheck.dump.ending import write_ending
    from paritycheck.dump.windows import next_window
    from paritycheck.paired.recipe.load import load_recipe
    from paritycheck.paired.run import run_recipe

    recipe = load_recipe(name, overrides)
    if capture.every and capture.stop_after:
        updates = 0
        for _ in range(capture.stop_after):
            updates = next_window(updates, "updates", capture.every)
        count = min(recipe.rollout.count, math.ceil(updates / recipe.train.updates))
        recipe = load_recipe(name, [*overrides, f"rollout.count={count}"])
    capture = with_folder(capture, out)
    # `watch` must know that the run goes on while its processes are still starting.
    write_ending(Path(capture.out), None)
    code = 1
    try:
        run_recipe(recipe, capture, say)
        code = 0
    finally:
        write_ending(Path(capture.out), code)
    return capture


def _save_command(capture: "Settings", command: list[str]) -> None:
    """So that a finding can say how to capture the same run with more values."""
    from paritycheck.dump.schema import COMMAND_FILE

    flags = {"--side": [capture.side] if capture.side else [], "--tap": capture.taps, "--model": capture.models}
    flags["--role"] = capture.roles
    flags |= {"--ops": capture.ops, "--rows": [str(capture.rows)] if capture.rows < 1 else []}
    flags["--every"] = [str(capture.every)] if capture.every else []
    flags["--stop-after"] = [str(capture.stop_after)] if capture.stop_after else []
    words = [word for flag, given in flags.items() for value in given for word in (flag, value)]
    words += [] if capture.loss else ["--no-loss"]
    text = json.dumps([*words, "--", *program(command)], ensure_ascii=False)
    write_whole(Path(capture.out, COMMAND_FILE), text.encode(errors="replace"))


def _run_command(command: list[str], capture: "Settings") -> int:
    from paritycheck.commands.child import run_command
    from paritycheck.commands.started import Started
    from paritycheck.dump.ending import write_ending
    from paritycheck.dump.windows import WindowCount
    from paritycheck.hooks.boot.launch import environment

    write_ending(Path(capture.out), None)
    complete, most = WindowCount(Path(capture.out)), capture.stop_after
    capture = replace(capture, run=secrets.token_hex(8))
    started = Started(Path(capture.out), capture.run)

    def done() -> bool:
        started.look()
        return most is not None and complete() >= most

    code, interrupted = run_command(command, environment(capture), started, done if most else None)
    write_ending(Path(capture.out), code, interrupted)
    return code


def _conclude(capture: "Settings", code: int) -> None:
    from paritycheck.commands.captured import nothing_captured, summary, warnings
    from paritycheck.dump.reader import open_dump

    try:
        with progress() as report:
            found = open_dump(Path(capture.out), report)
        if not any(event.record.kind == "call" for folder in found.folders for event in folder.events):
            raise InputError(nothing_captured(found, capture))
    except InputError as error:
        if not code:
            raise
        say(str(error))
    else:
        for warning in warnings(found, capture):
            say(f"warning: {warning}")
        say(summary(found))
    if code:
        say(f"The command failed with exit code {code}.")
        sys.exit(code)
