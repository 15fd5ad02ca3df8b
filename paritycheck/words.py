"""Counts, lists and shares, as a sentence has them."""

import math
from collections.abc import Sequence

_LISTED = 3


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int = _LISTED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def percent(share: float) -> str:
    """To two digits, as in "1.0%" and "0.012%"."""
    rounded = float(f"{share * 100:.2g}")
    return f"{rounded:.{max(1 - math.floor(math.log10(rounded)), 0)}f}%" if 1e-5 <= rounded < 1e5 else f"{rounded:g}%"
