"""The command line, and its exit codes. Exit 1 means a mismatch, so no error may end with it."""

import os
import sys
import traceback
from typing import Annotated

import typer

from paritycheck._errors import InputError
from paritycheck.commands._align import align
from paritycheck.commands._compare import compare
from paritycheck.commands._console import say
from paritycheck.commands._dump import Command, dump
from paritycheck.commands._env import env
from paritycheck.commands._record import record
from paritycheck.commands._show import show

UNUSABLE = 2
INTERRUPTED = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"paritycheck {version('paritycheck')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Check that a rollout engine and a trainer compute the same bits, and find out why not."""


app.command(cls=Command)(dump)
for command in (compare, record, align, show, env):
    app.command()(command)


def _explain(error: BaseException) -> None:
    if isinstance(error, InputError):
        say(f"error: {error}")
    elif isinstance(error, MemoryError):
        say("error: out of memory. Free some, or compare a smaller capture.")
    elif isinstance(error, OSError) and error.strerror:
        say(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error.strerror}.")
    elif os.environ.get("PARITYCHECK_TRACEBACK"):
        traceback.print_exception(error)
    else:
        say(f"error: a fault in paritycheck itself: {type(error).__name__}: {error}")
        say("Run it again with PARITYCHECK_TRACEBACK=1, and report the output.")


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="paritycheck")
    except SystemExit as stop:
        # typer ends with 1 on a closed pipe, and on an EOFError, which it takes for the user giving up.
        if isinstance(stop.__context__, typer.Abort) and isinstance(stop.__context__.__cause__, EOFError):
            _explain(stop.__context__.__cause__)
        if isinstance(stop.__context__, BrokenPipeError | typer.Abort):
            sys.exit(UNUSABLE)
        raise
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    # A panic in a native library is not an Exception.
    except BaseException as error:
        _explain(error)
        sys.exit(UNUSABLE)
