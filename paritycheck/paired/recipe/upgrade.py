"""Open recipes of earlier formats as today's. No other code knows of them.

Format 1 was written by the first two releases, and the second added `engine.name` to it. Format 2 has the same keys.
"""

from typing import Any


def upgraded(table: dict[str, Any]) -> dict[str, Any]:
    return table | {"format": 2} if table.get("format") == 1 else table
