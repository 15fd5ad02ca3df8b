"""Stage 5: one file for each cause. `registry` lists them in order."""
