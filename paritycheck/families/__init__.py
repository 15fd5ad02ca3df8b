"""One file for each model family. docs/families.md says how to add your own."""

from paritycheck.families._family import Family, Inputs, Replay, Row
from paritycheck.families._registry import family_named

__all__ = ["Family", "Inputs", "Replay", "Row", "family_named"]
