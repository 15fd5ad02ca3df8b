"""Rounding or fault: what `--accept` does. docs/rounding.md describes the method.

accept.py is the way in. Only the modules of `forward/` import torch, and they are imported when a row is replayed.
"""

__all__: list[str] = []
