"""One file for each cause. `registry` lists them in order."""
