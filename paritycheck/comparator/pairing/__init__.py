"""Stage 1: sides, passes, and which row belongs with which."""
