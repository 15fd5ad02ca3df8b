"""Stage 1: let one event stand for the ranks that made a call together."""
