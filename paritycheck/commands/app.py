"""The command line, and its exit codes. Exit 1 means a mismatch, so no error may end with it."""

import io
import os
import sys
from typing import Annotated

import typer

from paritycheck.commands.align import align
from paritycheck.commands.compare import compare
from paritycheck.commands.console import say
from paritycheck.commands.dump import DumpCommand, dump
from paritycheck.commands.env import env
from paritycheck.commands.explain import explain
from paritycheck.commands.options import Command
from paritycheck.commands.record import record
from paritycheck.commands.reports import void_earlier_reports
from paritycheck.commands.selftest import selftest
from paritycheck.commands.show import show
from paritycheck.commands.watch import watch
from paritycheck.errors import InputError

UNUSABLE = 2
INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command(cls=DumpCommand, short_help="Capture a built-in paired run, or your own command.")(dump)
app.command(cls=Command, short_help="Say whether two sides agree bit for bit, and if not, why.")(compare)
app.command(cls=Command, short_help="Judge a long run's windows as they complete.")(watch)
app.command(cls=Command, short_help="Record a standard that later runs must reproduce.")(record)
app.command(cls=Command, short_help="Change a recipe until it has parity.")(align)
app.command(cls=Command, short_help="Describe one rule, or list them all.")(explain)
app.command(cls=Command, short_help="List a dump, or print one of its tensors.")(show)
app.command(cls=Command, short_help="Print the environment that captures a running cluster.")(env)
app.command(cls=Command, short_help="Check capture and replay on this machine's device.")(selftest)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"paritycheck {version('paritycheck')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Check that a rollout engine and a trainer compute the same bits, and find out why not."""


def _explain(error: BaseException) -> None:
    if isinstance(error, InputError):
        say(f"error: {error}")
    elif isinstance(error, MemoryError):
        say("error: out of memory. Free some, or compare a smaller capture.")
    elif isinstance(error, OSError) and error.strerror:
        say(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error.strerror}.")
    elif os.environ.get("PARITYCHECK_TRACEBACK"):
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        say(f"error: a fault in paritycheck itself: {type(error).__name__}: {error}")
        say("Run it again with PARITYCHECK_TRACEBACK=1, and report the output.")


def _invoke() -> None:
    try:
        void_earlier_reports(sys.argv[1:])
        app(prog_name="paritycheck")
    except SystemExit as stop:
        # typer exits 1 on a closed pipe, and on an EOFError, which it takes for the user giving up.
        cause = stop.__context__.__cause__ if isinstance(stop.__context__, typer.Abort) else stop.__context__
        if isinstance(cause, BrokenPipeError | EOFError):
            raise cause from None
        raise
    finally:
        sys.stdout.flush()


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _invoke()
    except SystemExit:
        raise
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would then change the exit code.
        sys.stdout = io.StringIO()
        sys.exit(UNUSABLE)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    # A panic in a native library is not an Exception.
    except BaseException as error:
        _explain(error)
        sys.exit(UNUSABLE)
