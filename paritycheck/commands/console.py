"""Messages and progress. Both go to stderr, so that stdout holds the result alone."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from paritycheck.report.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

    from paritycheck.progress import Progress

_QUIET_SECONDS = 1.0
_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0


def say(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


class _Meter:
    """Silent while the work is short; then a bar on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self.terminal = sys.stderr.isatty()
        self.due = time.monotonic() + (_QUIET_SECONDS if self.terminal else _LINE_SECONDS / 2)
        self.bar: Bar | None = None

    def __call__(self, task: str, done: int, total: int) -> None:
        if (now := time.monotonic()) < self.due:
            return
        self.due = now + (_BAR_SECONDS if self.terminal else _LINE_SECONDS)
        if not self.terminal:
            say(f"{task}: {done} of {total}")
            return
        if self.bar is None:
            from rich.console import Console
            from rich.progress import Progress as Bar

            self.bar = Bar(console=Console(stderr=True), transient=True)
            self.bar.add_task(task)
            self.bar.start()
        self.bar.update(self.bar.task_ids[0], description=task, completed=done, total=total)


@contextmanager
def progress() -> Iterator["Progress"]:
    meter = _Meter()
    try:
        yield meter
    finally:
        if meter.bar is not None:
            meter.bar.stop()
