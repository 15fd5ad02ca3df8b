"""Pairing, judging and diagnosis."""

__all__: list[str] = []
