"""Rules on standards and metric streams."""
