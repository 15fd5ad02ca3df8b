"""Stage 3: what counts toward the verdict."""
