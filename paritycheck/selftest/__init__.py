"""`paritycheck selftest`: capture and replay, tried on this machine's device with torch alone."""

__all__: list[str] = []
