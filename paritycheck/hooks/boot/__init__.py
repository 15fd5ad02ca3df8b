"""Process start-up and launching. Every Python process of a captured run executes part of this."""
