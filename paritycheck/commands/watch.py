"""`paritycheck watch`: judge a long run's windows as they complete."""

import codecs
import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck.commands import options
from paritycheck.commands.compare import EXIT_CODES, print_report
from paritycheck.commands.console import say
from paritycheck.commands.reports import (
    STDOUT,
    asked_reports,
    belongs_to_a_dump,
    guard_reports,
    write_no_verdict,
    write_reports,
)
from paritycheck.errors import InputError

if TYPE_CHECKING:
    from paritycheck.policy import Options
    from paritycheck.result.windows import Outcome, WindowVerdict

STREAM_FILE = "watch.jsonl"
_LONGEST_LINE = 1 << 20
# Each line of a stream is an object. The only one may have been cut short.
_STREAM = re.compile(rb"\{.*(\}\s*\n|\Z)")


@options.judges
def watch(
    paths: Annotated[list[Path], options.path_argument("DUMP", "A dump with both sides, or one for each.")],
    exit_on_mismatch: Annotated[
        bool, typer.Option("--exit-on-mismatch", help="Print the first mismatch's report, and exit 1.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="Judge the windows that are complete now, and exit.")] = False,
    metrics: Annotated[
        Path | None,
        options.path_option(
            "--metrics", metavar="JSONL", text=f"Append the figures here. [default: DUMP/{STREAM_FILE}]"
        ),
    ] = None,
    standard: options.StandardFile = None,
    *,
    policy: "Options",
    verbose: options.Verbose = False,
    json: options.JsonFile = None,
    markdown: options.MarkdownFile = None,
    junit: options.JunitFile = None,
    html: options.HtmlFile = None,
) -> None:
    """Judge each window of `dump --every N` as it completes, until the run has ended.

    Each window gets a line here and a line of metrics. Reports are of the first mismatch, or else of the latest window.

    Exits 1 if a window was a mismatch, 2 if one was inconclusive or none could be judged, and 0 otherwise.
    """
    from paritycheck.api.watch import watch
    from paritycheck.report.windows import window_line
    from paritycheck.rules.coverage.window import watched_entries
    from paritycheck.verdict import verdict

    reports = asked_reports(json=json, markdown=markdown, junit=junit, html=html)
    target = metrics or paths[0] / STREAM_FILE
    guard_reports(reports, [*paths, target, *map(Path, filter(None, (standard, policy.get("config"))))])
    outcomes: list[Outcome] = []
    lines = sys.stderr if STDOUT in reports.values() else sys.stdout
    try:
        results = watch(
            *paths,
            follow=not once,
            standard=standard,
            **policy,
        )
        stream = _Stream(target)
        for result in results:
            (window,) = result.windows
            stream.append(window)
            print(window_line(window), file=lines, flush=True)
            if "mismatch" not in outcomes:
                write_reports(reports, result)
            outcomes.append(window.outcome)
            last = exit_on_mismatch and window.outcome == "mismatch"
            if last or verbose:
                print_report(result, verbose, to_stderr=lines is sys.stderr)
            if last:
                break
        if not outcomes:
            raise InputError(f"{paths[0]}: no window of a trainer is complete. Give the dumps of both sides.")
    except Exception as error:
        # The report of a window that passed must not stand for a run that could not be followed to its end.
        if "mismatch" not in outcomes:
            write_no_verdict(reports, paths, str(error) if isinstance(error, InputError) else None)
        raise
    say("Windows: " + ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).items()) + ".")
    sys.exit(EXIT_CODES[verdict(watched_entries(outcomes))])


class _Stream:
    """A `watch` that is started again judges the same windows, and must not give their lines twice."""

    def __init__(self, path: Path) -> None:
        self._path, self._lines = path, set[bytes]()
        if belongs_to_a_dump(path):
            raise InputError(f"{path}: this place belongs to a dump. Give --metrics a file outside it.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                first = file.read(_LONGEST_LINE).removeprefix(codecs.BOM_UTF8).lstrip()
                if first and not _STREAM.match(first):
                    raise InputError(
                        f"{path}: it is not a metric stream, so it is unchanged. Give --metrics a new name."
                    )
                file.seek(0)
                self._lines.update(map(bytes.strip, file))
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}). Give --metrics another path.") from None

    def append(self, window: "WindowVerdict") -> None:
        from paritycheck.result.windows import STEP_KEY

        # Strict JSON has no NaN. The verdict beside it says that the window failed.
        numbers = {name: value for name, value in window.numbers.items() if math.isfinite(value)}
        line = json.dumps({"step_key": STEP_KEY, **numbers}).encode()
        if line not in self._lines:
            with self._path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                unended = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * unended + line + b"\n")
