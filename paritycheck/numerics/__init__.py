"""Dtypes, casts, distances and the step's formulas, in numpy."""

__all__: list[str] = []
