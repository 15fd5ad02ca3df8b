"""Reports, all rendered from one result tree."""

__all__: list[str] = []
