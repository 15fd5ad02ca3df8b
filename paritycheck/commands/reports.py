"""The files of `--json`, `--markdown`, `--junit` and `--html`: each replaces only a report, and none is left stale."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from paritycheck.errors import InputError
from paritycheck.files import write_whole

if TYPE_CHECKING:
    from paritycheck.result import Result

STDOUT = Path("-")
KINDS = ("json", "markdown", "junit", "html")

_HEAD_BYTES = 4096
_VERDICT = "(?:PARITY|EQUIVALENT|MISMATCH|INCONCLUSIVE)"
# How a report of each kind begins, in every release.
_REPORT = re.compile(
    rf'\s*(?:\{{\s*"format":\s*\d+,\s*"verdict":\s*"(?i:{_VERDICT})"'
    rf"|## {_VERDICT}\b"
    r'|<\?xml [^>]*>\s*<testsuites name="paritycheck"'
    rf"|<!doctype html>.*<title>{_VERDICT}: paritycheck</title>)".encode(),
    re.DOTALL,
)
# The files in a dump's own folder. Some are empty, and some are read if they are there at all.
_DUMPS_OWN = re.compile(
    r"run-.*\.(ok|incomplete)|ending-.*\.json|budget-.*\.ledger|dropped\.(txt|jsonl)|recipe\.toml|(process|command)\.json"
)
_UNFINISHED = "The command did not get as far as a verdict. Its output says why."


def asked_reports(**paths: Path | None) -> dict[str, Path]:
    return {kind: path for kind, path in paths.items() if path is not None}


def guard_reports(reports: Mapping[str, Path], inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, a report that would cost the user a file."""
    taken = [os.path.realpath(path) for path in inputs]
    for kind, path in reports.items():
        if os.path.realpath(path) in taken:
            raise InputError(f"{path}: this command already reads or writes it. Give the report a file of its own.")
        taken.append(os.path.realpath(path))
        _refuse_other_file(kind, path)


def belongs_to_a_dump(path: Path) -> bool:
    real = Path(os.path.realpath(path))
    if os.path.exists(real.with_name("process.json")) and os.path.exists(real.with_name("count")):
        return True
    return bool(_DUMPS_OWN.fullmatch(real.name)) and _in_a_dump(real)


def _in_a_dump(real: Path) -> bool:
    return any(real.parent.glob("process-*/process.json")) or any(real.parent.glob("run-*.ok"))


def _refuse_other_file(kind: str, path: Path) -> None:
    if _is_stream(path):
        return
    real = Path(os.path.realpath(path))
    if belongs_to_a_dump(path) or (real.name == "metrics.jsonl" and _in_a_dump(real)):
        raise InputError(f"{path}: this place belongs to a dump. Give --{kind} a file outside it.")
    if os.path.isfile(path) and os.path.getsize(path) and not _is_report(path):
        raise InputError(
            f"{path}: it is not a report, so it was not replaced. --{kind} takes the file to write: "
            f"give it a new name, or - for stdout."
        )


def _is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor cannot be renamed over, and holds no earlier report."""
    if path == STDOUT or re.fullmatch(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+", os.path.abspath(path)):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _REPORT.match(file.read(_HEAD_BYTES)) is not None
    except OSError:
        return False


def write_reports(reports: Mapping[str, Path], result: "Result") -> None:
    """A report that cannot be written does not hold up the others."""
    failures = []
    for kind, path in reports.items():
        try:
            _write(kind, path, import_module(f"paritycheck.report.{kind}").render(result))
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError("\n".join(failures))


def _write(kind: str, path: Path, text: str) -> None:
    if path == STDOUT:
        sys.stdout.write(text)
        return
    content = text.encode(errors="backslashreplace")
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
            return
        _refuse_other_file(kind, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        _withdraw(path)
        raise InputError(f"{path}: cannot be written ({error.strerror}). Give --{kind} another path.") from None


def _withdraw(path: Path) -> None:
    """No report is better than an earlier run's verdict."""
    if _is_stream(path) or not _is_report(path):
        return
    try:
        os.unlink(os.path.realpath(path))
    except OSError:
        with suppress(OSError):
            os.truncate(path, 0)


def write_no_verdict(reports: Mapping[str, Path], paths: Sequence[Path], reason: str | None = None) -> None:
    """Say in each report why there is no verdict. The reason matters more than a report that cannot be written."""
    from paritycheck.result import Result

    with suppress(InputError):
        write_reports(reports, Result(paths=tuple(map(str, paths)), doubts=(reason or _UNFINISHED,)))


def void_earlier_reports(words: Sequence[str]) -> None:
    """Make the earlier reports that this command line names inconclusive, before anything can go wrong.

    The words are read here and not by the parser, which gives up at the first bad option. Nor would a handler do: a
    process that is killed, as for lack of memory, runs none.
    """
    words = words[: words.index("--")] if "--" in words else words
    if not {"compare", "watch"} & {*words} or {"-h", "--help", "--version"} & {*words}:
        return
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        kind, path = flag.removeprefix("--"), Path(value if equals else following)
        if flag.startswith("--") and kind in KINDS and not _is_stream(path) and _is_report(path):
            write_no_verdict({kind: path}, ())
