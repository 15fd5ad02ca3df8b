"""The command line, and its exit codes. Exit 1 means a mismatch, so no error may end with it."""

import io
import os
import sys

import click

from paritycheck.commands.align import align
from paritycheck.commands.compare import compare
from paritycheck.commands.console import say
from paritycheck.commands.dump import dump
from paritycheck.commands.env import env
from paritycheck.commands.record import record
from paritycheck.commands.show import show
from paritycheck.errors import InputError

UNUSABLE = 2
INTERRUPTED = 130


@click.group(
    commands=[dump, compare, record, align, show, env],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="paritycheck", message="paritycheck %(version)s")
def app() -> None:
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
    """click's own main would exit 1 on a closed pipe, on Ctrl-C and on any EOFError."""
    try:
        with app.make_context("paritycheck", sys.argv[1:]) as context:
            app.invoke(context)
        sys.exit(0)
    finally:
        sys.stdout.flush()


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _invoke()
    except SystemExit:
        raise
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(UNUSABLE)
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
