"""How long work reports its progress."""

from collections.abc import Callable

# Called with what is being done, the count done and the total.
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    """The default for callers that show none."""
