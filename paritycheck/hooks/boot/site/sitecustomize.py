"""Start paritycheck's capture in this process, then run the sitecustomize that this one hides.

Any Python that the command starts executes this file, so its syntax is that of the oldest.
"""

import os
import sys

_OLDEST_CAPTURED = (3, 10)
# Other installs' copies of this file are skipped too, or two of them would run each other for ever.
_OURS = os.path.join("paritycheck", "hooks", "boot", "site")


def _start():  # type: () -> None
    root = os.path.normpath(os.path.join(os.path.dirname(os.path.abspath(__file__)), "../../../.."))
    try:
        import paritycheck  # noqa: F401
    except ImportError:
        # The command runs in another environment than the one that paritycheck is installed in.
        _import_from("paritycheck", [root])
    from paritycheck.hooks.startup import install

    install()


def _import_from(name, folders):  # type: (str, list[str]) -> None
    """Import a module, if one of these folders has it."""
    if sys.version_info[0] == 2:  # noqa: UP036
        import pkgutil

        loaders = [finder.find_module(name) for finder in map(pkgutil.get_importer, folders) if finder]
        for loader in [each for each in loaders if each][:1]:
            loader.load_module(name)
        return
    # importlib.util would do this, but importing it takes longer than all the rest.
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = type(sys)(name)
        vars(module).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent, __file__=spec.origin)
        if spec.submodule_search_locations is not None:
            module.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(module)


if sys.version_info >= _OLDEST_CAPTURED:
    _start()
_import_from("sitecustomize", [entry for entry in sys.path if not os.path.abspath(entry).endswith(_OURS)])
