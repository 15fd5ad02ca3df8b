"""Stage 3: which site belongs with which, and where each pair is equal."""
