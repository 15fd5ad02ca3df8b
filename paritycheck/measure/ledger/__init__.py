"""What became of every row, step and site that was captured."""
