"""Check that a rollout engine and a trainer compute the same bits, and find out why not.

The public API is the `__all__` of this package and of its sub-packages. Everything else may change.
"""

# Every captured process imports this file at start-up, so it imports nothing until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from paritycheck.api.compare import compare
    from paritycheck.dump.browse import load
    from paritycheck.errors import InputError
    from paritycheck.hooks.attach import attach, detach, tap
    from paritycheck.precision import InputDtypePolicy

__all__ = ["InputDtypePolicy", "InputError", "attach", "compare", "detach", "load", "tap"]

_HOMES = {
    "InputDtypePolicy": "precision",
    "InputError": "errors",
    "attach": "hooks.attach",
    "compare": "api.compare",
    "detach": "hooks.attach",
    "load": "dump.browse",
    "tap": "hooks.attach",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'paritycheck' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"paritycheck.{_HOMES[name]}"), name)
