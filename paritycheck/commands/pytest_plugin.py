"""The pytest plugin. It loads in every pytest run, so it imports the rest of the package only when a test calls it."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from paritycheck.result import Result

PathLike = str | os.PathLike[str]
# User properties reach the summary from pytest-xdist's workers too.
_PROPERTY = "paritycheck"


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("paritycheck")
    group.addoption("--paritycheck-record", action="store_true", help="Record each standard that assert_parity names.")
    group.addoption("--paritycheck-portable", action="store_true", help="Judge only the portable part of standards.")


@pytest.fixture
def assert_parity(request: "pytest.FixtureRequest") -> Callable[..., "Result"]:
    """Takes the arguments of `paritycheck.compare`, and fails the test unless the verdict is parity or equivalent."""

    def tell(lines: Sequence[str]) -> None:
        request.node.user_properties.extend((_PROPERTY, line) for line in lines)

    def check(*paths: PathLike, standard: PathLike | None = None, portable: bool = False, **options: Any) -> "Result":
        __tracebackhide__ = True
        from paritycheck.api.compare import compare
        from paritycheck.api.record import record
        from paritycheck.errors import InputError
        from paritycheck.report.acceptance import acceptance_line
        from paritycheck.report.details import waiver_lines
        from paritycheck.report.terminal import render
        from paritycheck.result import PASSES

        try:
            if standard is not None and request.config.getoption("paritycheck_record"):
                recording = record(*paths, standard=standard, **options)
                tell([f"recorded {standard}", *recording.changes])
            portable = portable or bool(standard and paths and request.config.getoption("paritycheck_portable"))
            result = compare(*paths, standard=standard, portable=portable, **options)
        except InputError as error:
            report = str(error)
        else:
            tell(
                [
                    *(f"waiver at {line}" for line in waiver_lines(result)),
                    *filter(None, [acceptance_line(result)]),
                    *result.warnings,
                ]
            )
            if result.verdict in PASSES:
                return result
            report = render(result)
        hint = "\nTo record from pytest, add --paritycheck-record." if standard else ""
        raise AssertionError(report + hint)

    return check


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    lines = [
        f"{report.nodeid}: {text}"
        for report in reports
        if report.when == "call"
        for name, text in report.user_properties
        if name == _PROPERTY
    ]
    if lines:
        from paritycheck.report.text import printable

        terminalreporter.section("paritycheck")
        for line in lines:
            terminalreporter.line(printable(line))
