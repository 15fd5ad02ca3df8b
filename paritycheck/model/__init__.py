"""What the tensors of a call mean. Nothing outside this folder reads a meaning from an argument's name or shape."""
