"""The dump format: schema, dtypes, digests, writer and readers."""

__all__: list[str] = []
