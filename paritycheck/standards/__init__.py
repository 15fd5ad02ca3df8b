"""Standards: record and check."""

__all__: list[str] = []
