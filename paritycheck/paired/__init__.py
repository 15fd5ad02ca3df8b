"""The built-in paired GRPO run."""

__all__: list[str] = []
