"""One file for each model family. docs/recipes.md says how to add your own."""

from paritycheck.families.family import Family, Implementation, Inputs, Replay, Row
from paritycheck.families.registry import family_named

__all__ = ["Family", "Implementation", "Inputs", "Replay", "Row", "family_named"]
