"""paritycheck compare."""

import gc
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from paritycheck.commands import options
from paritycheck.commands.console import progress
from paritycheck.errors import InputError
from paritycheck.result import DEFAULT_CLIP_RANGE

if TYPE_CHECKING:
    from paritycheck.result import Result

EXIT_CODES = {"parity": 0, "equivalent": 0, "mismatch": 1, "inconclusive": 2}
STDOUT = Path("-")


def compare(
    paths: Annotated[list[Path] | None, options.path_argument("PATH", "One dump, or two things to compare.")] = None,
    metrics: options.Stream = None,
    standard: options.StandardFile = None,
    portable: options.PortableOnly = False,
    metric_globs: options.MetricGlobs = None,
    config: options.ConfigFile = None,
    clip_range: options.ClipRange = DEFAULT_CLIP_RANGE,
    accept: options.Accept = None,
    model: options.ReplayedModel = None,
    strict: options.Strict = False,
    json: options.JsonFile = None,
    markdown: options.MarkdownFile = None,
    junit: options.JunitFile = None,
    html: options.HtmlFile = None,
) -> None:
    """Say whether two sides agree bit for bit, and if not, why.

    Give one dump that holds both sides, or two paths: a rollout and a train dump, two runs of one side, two standards,
    two folders of sglang's dumper, or two files or folders of .safetensors, .pt, .npy or .npz.

    Exits 0 for parity or equivalent, 1 for a mismatch, and 2 when inconclusive or when the input cannot be used.
    """
    from paritycheck.api.compare import compare
    from paritycheck.result import Result

    paths = paths or []
    reports = asked_reports(json=json, markdown=markdown, junit=junit, html=html)
    guard_reports([*reports.values()], [*paths, *filter(None, (metrics, standard, config))])
    _tune_memory()
    try:
        with progress() as meter:
            result = compare(
                *paths,
                metrics=metrics,
                standard=standard,
                portable=portable,
                config=config,
                metric_globs=metric_globs or (),
                clip_range=clip_range,
                accept=accept or (),
                model=model,
                strict=strict,
                progress=meter,
            )
    except InputError as error:
        # Otherwise CI would publish whatever an earlier run left in these files.
        write_reports(reports, Result(paths=tuple(map(str, paths)), doubts=(str(error),)))
        raise
    try:
        write_reports(reports, result)
    finally:
        print_report(result, to_stderr=STDOUT in reports.values())
    sys.exit(EXIT_CODES[result.verdict])


def _tune_memory() -> None:
    """Settings for a whole process, which `paritycheck.compare` must leave to its caller."""
    # Nearly all that a comparison builds lives to its end, so frequent collections find nothing.
    gc.set_threshold(100_000)
    # Once glibc has freed a block this large, it stops handing each tensor's buffer back and faulting it in again.
    bytes(16 << 20)


def asked_reports(**paths: Path | None) -> dict[str, Path]:
    return {kind: path for kind, path in paths.items() if path is not None}


def guard_reports(reports: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = [os.path.realpath(path) for path in inputs]
    for path in reports:
        if os.path.realpath(path) in taken:
            raise InputError(f"{path}: this command already reads or writes it. Give the report a file of its own.")
        taken.append(os.path.realpath(path))


def write_reports(reports: Mapping[str, Path], result: "Result") -> None:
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


def print_report(result: "Result", to_stderr: bool) -> None:
    from paritycheck.report.terminal import WIDTH, render

    stream = sys.stderr if to_stderr else sys.stdout
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(max(shutil.get_terminal_size().columns, 40), 120) if stream.isatty() else WIDTH
    print(render(result, width=width, colour=colour), end="", file=stream, flush=True)
