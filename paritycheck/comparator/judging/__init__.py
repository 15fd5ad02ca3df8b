"""Stage 4: what counts, and the verdict."""
