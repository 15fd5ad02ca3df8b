"""The globs that choose sites and metrics."""

from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, though it may hold brackets."""
    return name == pattern or fnmatchcase(name, pattern)
