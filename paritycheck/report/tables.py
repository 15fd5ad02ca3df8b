"""Tables as lines of plain text."""

import io
from collections.abc import Iterable, Sequence

from paritycheck.report.text import printable

MAX_CELL = 4000


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """One line for the header, and one for each row."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)[:MAX_CELL]) for cell in row))
    text = io.StringIO()
    Console(
        file=text, width=1 << 20, height=1, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]
