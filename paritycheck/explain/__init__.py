"""Trace unequal tensors to their causes, and merge, order and locate the findings."""
