"""Let one event stand for the ranks that made a call together."""
