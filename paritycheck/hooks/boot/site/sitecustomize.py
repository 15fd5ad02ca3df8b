"""Start paritycheck's capture in this process, then run the sitecustomize that this one hides."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def _run(spec: ModuleSpec) -> None:
    # importlib.util would do this, but importing it takes longer than all the rest.
    module = sys.modules[spec.name] = type(sys)(spec.name)
    vars(module).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent, __file__=spec.origin)
    if spec.submodule_search_locations is not None:
        module.__path__ = spec.submodule_search_locations
    assert spec.loader is not None
    spec.loader.exec_module(module)


def _main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        import paritycheck  # noqa: F401
    except ImportError:
        # The command runs in another environment than the one that paritycheck is installed in.
        if package := PathFinder.find_spec("paritycheck", [os.path.normpath(os.path.join(here, "../../../.."))]):
            _run(package)
    from paritycheck.hooks.startup import install

    install()
    # Other installs' copies of this file are skipped too, or two of them would run each other for ever.
    ours = (os.path.join("paritycheck", "hooks", "boot", "site"), os.path.join("paritycheck", "hooks", "_site"))
    others = [entry for entry in sys.path if not os.path.abspath(entry).endswith(ours)]
    hidden = PathFinder.find_spec("sitecustomize", others)
    if hidden and hidden.loader:
        _run(hidden)


_main()
