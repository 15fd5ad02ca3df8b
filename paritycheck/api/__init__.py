"""The request, and what the command line, the pytest plugin and Python callers do with it."""

__all__: list[str] = []
