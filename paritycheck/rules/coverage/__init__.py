"""Rules on what the capture saw, and what it lacks."""
