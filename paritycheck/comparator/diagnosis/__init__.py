"""Stage 6: ask the causes, merge their findings and put them in order."""
