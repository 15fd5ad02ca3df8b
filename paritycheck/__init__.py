"""Check that a rollout engine and a trainer compute the same bits, and find out why not.

The public API is the `__all__` of this package and of its sub-packages. Everything else may change.
"""

# Every captured process imports this file at start-up, so it imports nothing until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from paritycheck.api.compare import compare
    from paritycheck.api.record import record
    from paritycheck.api.watch import watch
    from paritycheck.dump.browse import load
    from paritycheck.errors import InputError
    from paritycheck.hooks.attach import attach, detach, tap
    from paritycheck.hooks.boot.labels import label
    from paritycheck.precision import InputDtypePolicy
    from paritycheck.result import Finding, Result

__all__ = [
    "Finding",
    "InputDtypePolicy",
    "InputError",
    "Result",
    "attach",
    "compare",
    "detach",
    "label",
    "load",
    "record",
    "tap",
    "watch",
]

_HOMES = {
    "Finding": "result",
    "InputDtypePolicy": "precision",
    "InputError": "errors",
    "Result": "result",
    "attach": "hooks.attach",
    "compare": "api.compare",
    "detach": "hooks.attach",
    "label": "hooks.boot.labels",
    "load": "dump.browse",
    "record": "api.record",
    "tap": "hooks.attach",
    "watch": "api.watch",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'paritycheck' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"paritycheck.{_HOMES[name]}"), name)
