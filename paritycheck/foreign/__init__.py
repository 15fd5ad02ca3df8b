"""Other people's tensor files."""

__all__: list[str] = []
