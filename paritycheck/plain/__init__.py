"""Compare tensor files that other programs wrote, by name."""
