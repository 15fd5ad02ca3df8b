import sys
import textwrap

import pytest


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Write a module that can be imported until the test ends."""
    monkeypatch.syspath_prepend(tmp_path)
    packages = set()

    def write(name, text):
        path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        for parent in path.relative_to(tmp_path).parents[:-1]:
            (tmp_path / parent / "__init__.py").touch()
        path.write_text("import torch\n" + textwrap.dedent(text))
        packages.add(name.partition(".")[0])
        return name

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
