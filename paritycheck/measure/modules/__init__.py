"""The modules of a pair of rows: their tensors, weights, settings and history."""
