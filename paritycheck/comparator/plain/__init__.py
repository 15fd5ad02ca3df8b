"""Tensor files that are matched by name."""
