"""paritycheck compare."""

import atexit
import gc
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from paritycheck.commands import options
from paritycheck.commands.console import progress
from paritycheck.commands.reports import STDOUT, asked_reports, guard_reports, write_no_verdict, write_reports
from paritycheck.errors import InputError

if TYPE_CHECKING:
    from paritycheck.policy import Options
    from paritycheck.result import Result

EXIT_CODES = {"parity": 0, "equivalent": 0, "mismatch": 1, "inconclusive": 2}


@options.judges
def compare(
    paths: Annotated[list[Path] | None, options.path_argument("PATH", "One dump, or two things to compare.")] = None,
    metrics: options.Stream = None,
    standard: options.StandardFile = None,
    portable: options.PortableOnly = False,
    metric_globs: options.MetricGlobs = None,
    *,
    policy: "Options",
    verbose: options.Verbose = False,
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
    _tune_memory()
    from paritycheck.api.compare import compare

    paths = paths or []
    reports = asked_reports(json=json, markdown=markdown, junit=junit, html=html)
    guard_reports(reports, [*paths, *map(Path, filter(None, (metrics, standard, policy.get("config"))))])
    try:
        with progress() as meter:
            result = compare(
                *paths,
                metrics=metrics,
                standard=standard,
                portable=portable,
                metric_globs=metric_globs or (),
                **policy,
                progress=meter,
            )
    except InputError as error:
        write_no_verdict(reports, paths, str(error))
        raise
    try:
        write_reports(reports, result)
    finally:
        print_report(result, verbose, to_stderr=STDOUT in reports.values())
    sys.exit(EXIT_CODES[result.verdict])


def _tune_memory() -> None:
    """Settings for a whole process, which `paritycheck.compare` must leave to its caller."""
    # Nearly all that a comparison builds lives to its end, so frequent collections find nothing.
    gc.set_threshold(500_000)
    # Nor need it be freed object by object as the process ends.
    atexit.register(gc.freeze)
    # Once glibc has freed a block this large, it stops handing each tensor's buffer back and faulting it in again.
    bytes(16 << 20)


def print_report(result: "Result", verbose: bool, to_stderr: bool = False) -> None:
    from paritycheck.report.terminal import WIDTH, render

    stream = sys.stderr if to_stderr else sys.stdout
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(max(shutil.get_terminal_size().columns, 40), 120) if stream.isatty() else WIDTH
    print(render(result, width=width, colour=colour, verbose=verbose), end="", file=stream, flush=True)
