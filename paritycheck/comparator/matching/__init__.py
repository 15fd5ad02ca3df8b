"""Stage 2: which site belongs with which, and where each pair is equal."""
