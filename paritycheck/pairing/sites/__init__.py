"""Decide which site of one side is which of the other, and where two rows are equal."""
