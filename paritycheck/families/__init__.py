"""One file for each model family."""

__all__: list[str] = []
