"""One file for each cause. Each offers functions that return a finding, or None where the cause does not apply."""
