"""What the dumps hold of one run: its sides, its joined ranks, its updates and its windows."""
