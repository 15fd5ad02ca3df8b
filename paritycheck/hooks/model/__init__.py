"""A DiT's modules, names, weights and adapters."""
