"""paritycheck compare."""

import gc
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paritycheck.commands import options as options_module
from paritycheck.commands.console import progress
from paritycheck.commands.options import path_option
from paritycheck.errors import InputError

if TYPE_CHECKING:
    from paritycheck.result import Result

EXIT_CODES = {"parity": 0, "mismatch": 1, "inconclusive": 2}
STDOUT = Path("-")
_REPORTS = ("json", "markdown", "junit", "html")


@click.command(short_help="Say whether two sides agree bit for bit, and if not, why.")
@click.argument("paths", nargs=-1, type=options_module.PATH, metavar="[PATH [PATH]]")
@path_option("--metrics", metavar="JSONL", text="The run's metric stream; by default the dump's metrics.jsonl.")
@path_option("--standard", metavar="FILE", text="A standard that the run must meet.")
@click.option("--portable", is_flag=True, help="Judge the standard's portable part alone.")
@options_module.metric_globs
@options_module.config
@click.option("--clip-range", default=1e-4, metavar="NUMBER", help="The trainer's clip range.")
@path_option("--json", metavar="FILE", text="Write the result as JSON; - is stdout.")
@path_option("--markdown", metavar="FILE", text="Write a Markdown summary.")
@path_option("--junit", metavar="FILE", text="Write JUnit XML.")
@path_option("--html", metavar="FILE", text="Write one offline HTML page.")
def compare(paths: tuple[Path, ...], **options: Any) -> None:
    """Say whether two sides agree bit for bit, and if not, why.

    Give one dump that holds both sides, or two paths: a rollout and a train dump, two runs of one side, two standards,
    two folders of sglang's dumper, or two files or folders of .safetensors, .pt, .npy or .npz.

    Exits 0 for parity, 1 for a mismatch, and 2 when inconclusive or when the input cannot be used.
    """
    from paritycheck.api import compare as compare_module
    from paritycheck.result import Result

    reports = {kind: path for kind in _REPORTS if (path := options.pop(kind)) is not None}
    _guard([*reports.values()], [*paths, *(value for value in options.values() if isinstance(value, Path))])
    _tune_memory()
    try:
        with progress() as meter:
            result = compare_module.compare(*paths, progress=meter, **options)
    except InputError as error:
        # Otherwise CI would publish whatever an earlier run left in these files.
        _write(reports, Result(paths=tuple(map(str, paths)), doubts=(str(error),)))
        raise
    try:
        _write(reports, result)
    finally:
        _print(result, to_stderr=STDOUT in reports.values())
    sys.exit(EXIT_CODES[result.verdict])


def _tune_memory() -> None:
    """Settings for a whole process, which `paritycheck.compare` must leave to its caller."""
    # Nearly all that a comparison builds lives to its end, so frequent collections find nothing.
    gc.set_threshold(100_000)
    # Once glibc has freed a block this large, it stops handing each tensor's buffer back and faulting it in again.
    bytes(16 << 20)


def _guard(reports: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = [os.path.realpath(path) for path in inputs]
    for path in reports:
        if os.path.realpath(path) in taken:
            raise InputError(f"{path}: this command already reads or writes it. Give the report a file of its own.")
        taken.append(os.path.realpath(path))


def _write(reports: Mapping[str, Path], result: "Result") -> None:
    for kind, path in reports.items():
        text = import_module(f"paritycheck.report.{kind}").render(result)
        if path == STDOUT:
            sys.stdout.write(text)
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}). Give --{kind} another path.") from None


def _print(result: "Result", to_stderr: bool) -> None:
    from paritycheck.report.terminal import WIDTH, render

    stream = sys.stderr if to_stderr else sys.stdout
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(max(shutil.get_terminal_size().columns, 40), 120) if stream.isatty() else WIDTH
    print(render(result, width=width, colour=colour), end="", file=stream, flush=True)
