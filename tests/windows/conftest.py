from tests.hooks.conftest import out

__all__ = ["out"]
