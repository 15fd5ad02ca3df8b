"""Start paritycheck's capture in this process, then run the sitecustomize that this one hides."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def _run(spec: ModuleSpec) -> None:
    from importlib.util import module_from_spec

    assert spec.loader is not None
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        import paritycheck  # noqa: F401
    except ImportError:
        # The command runs in another environment than the one that paritycheck is installed in.
        if package := PathFinder.find_spec("paritycheck", [os.path.normpath(os.path.join(here, "../../.."))]):
            _run(package)
    from paritycheck.hooks._startup import install

    install()
    # Other installs' copies of this file are skipped too, or two of them would run each other for ever.
    ours = os.path.join("paritycheck", "hooks", "_site")
    others = [entry for entry in sys.path if not os.path.abspath(entry).endswith(ours)]
    hidden = PathFinder.find_spec("sitecustomize", others)
    if hidden and hidden.loader:
        _run(hidden)


_main()
