import itertools
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

import paritycheck
from paritycheck.hooks.boot.launch import prepare
from paritycheck.hooks.boot.settings import Settings
from paritycheck.paired.engine.client import RunningEngine, start_engine
from paritycheck.paired.recipe.load import changed, load_recipe
from paritycheck.paired.run import run_trainer


@dataclass
class Bench:
    """One engine, and as many trainers as the tests need."""

    engine: RunningEngine
    folder: Path
    values: str
    numbers: itertools.count

    def train(self, *overrides):
        out = prepare(self.folder / f"trainer-{next(self.numbers)}")
        recipe = changed(self.engine.recipe, overrides)
        run_trainer(self.engine, recipe, Settings(out=str(out), values=self.values), say=print)
        return self.engine.out, out

    def compare(self, *overrides):
        return paritycheck.compare(*self.train(*overrides))


@pytest.fixture(scope="module", autouse=True)
def plants_are_importable():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
        yield


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    @contextmanager
    def start(name, *overrides, values="boundary"):
        folder = tmp_path_factory.mktemp(name)
        capture = Settings(out=str(prepare(folder / "engine")), values=values)
        with start_engine(load_recipe(name, overrides), capture) as engine:
            yield Bench(engine, folder, values, itertools.count())

    return start


@pytest.fixture(scope="session")
def standards():
    return Path(__file__).parents[2] / "standards"
