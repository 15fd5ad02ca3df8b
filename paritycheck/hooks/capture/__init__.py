"""What every observer shares: the sink that it writes to, and the patches through which it sees."""
