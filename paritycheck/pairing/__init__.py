"""Find each row's and each step's partner on the other side."""
