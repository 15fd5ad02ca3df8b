"""paritycheck compare."""

import gc
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck._errors import InputError
from paritycheck.commands._console import progress
from paritycheck.commands._options import ConfigOption, MetricOption

if TYPE_CHECKING:
    from paritycheck.comparator._result import Result

EXIT_CODES = {"parity": 0, "mismatch": 1, "inconclusive": 2}
STDOUT = Path("-")


def compare(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[PATH [PATH]]", help="What to compare.")] = None,
    metrics: Annotated[
        Path | None, typer.Option(metavar="JSONL", help="The run's metric stream; by default the dump's metrics.jsonl.")
    ] = None,
    standard: Annotated[Path | None, typer.Option(metavar="FILE", help="A standard that the run must meet.")] = None,
    portable: Annotated[bool, typer.Option("--portable", help="Judge the standard's portable part alone.")] = False,
    metric: MetricOption = None,
    config: ConfigOption = None,
    clip_range: Annotated[float, typer.Option(metavar="NUMBER", help="The trainer's clip range.")] = 1e-4,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the result as JSON; - is stdout.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Markdown summary.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one offline HTML page.")] = None,
) -> None:
    """Say whether two sides agree bit for bit, and if not, why.

    Give one dump that holds both sides, or two paths: a rollout and a train dump, two runs of one side, two standards,
    two folders of sglang's dumper, or two files or folders of .safetensors, .pt, .npy or .npz.

    Exits 0 for parity, 1 for a mismatch, and 2 when inconclusive or when the input cannot be used.
    """
    from paritycheck import _api
    from paritycheck.comparator._result import Result

    asked = {"json": json, "markdown": markdown, "junit": junit, "html": html}
    reports = {kind: path for kind, path in asked.items() if path is not None}
    paths = paths or []
    _guard(list(reports.values()), [path for path in (*paths, metrics, standard, config) if path is not None])
    _tune_memory()
    try:
        with progress() as meter:
            result = _api.compare(
                *paths,
                metrics=metrics,
                standard=standard,
                portable=portable,
                config=config,
                metric_globs=metric or [],
                clip_range=clip_range,
                progress=meter,
            )
    except InputError as error:
        # Otherwise CI would publish whatever an earlier run left in these files.
        _write(reports, Result(paths=tuple(map(str, paths)), doubts=(str(error),)))
        raise
    try:
        _write(reports, result)
    finally:
        _print(result, to_stderr=STDOUT in reports.values())
    raise typer.Exit(EXIT_CODES[result.verdict])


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
        text = import_module(f"paritycheck.report._{kind}").render(result)
        if path == STDOUT:
            sys.stdout.write(text)
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}). Give --{kind} another path.") from None


def _print(result: "Result", to_stderr: bool) -> None:
    from paritycheck.report._terminal import WIDTH, render

    stream = sys.stderr if to_stderr else sys.stdout
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(max(shutil.get_terminal_size().columns, 40), 120) if stream.isatty() else WIDTH
    print(render(result, width=width, colour=colour), end="", file=stream, flush=True)
