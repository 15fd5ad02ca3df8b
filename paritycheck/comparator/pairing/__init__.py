"""Stage 2: sides, and which row belongs with which."""
