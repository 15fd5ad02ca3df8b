"""Other people's tensors, as the readers of their files list them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import Struct


class Entry(Struct, gc=False):
    """One tensor: `size` bytes in C order at `offset` of a file, or else what `load` returns."""

    # Empty for a file that holds one tensor without a name.
    name: str
    file: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    offset: int = 0
    size: int = 0
    # Of its bytes, where listing read them anyway.
    digest: int | None = None
    load: Callable[[], np.ndarray] | None = None
    step: int | None = None
    # Counts the times that a name was dumped within a step.
    repeat: int = 0


@dataclass(eq=False)
class Source:
    """What one path holds."""

    path: Path
    files: list[str]
    ignored: list[str]
    entries: list[Entry] = field(default_factory=list)
    # The entries are in execution order.
    ordered: bool = False
    # Loading adds to these.
    # Each is a tensor's name, and how its ranks disagree.
    failures: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
