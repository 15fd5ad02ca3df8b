"""The trainer's precision logic."""

__all__: list[str] = []
