"""The GRPO loop, from outside: pass adapters to the engine and samples to the trainer. This imports no torch."""

import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from paritycheck.dump import schema
from paritycheck.errors import InputError
from paritycheck.files import write_whole
from paritycheck.hooks.boot.launch import environment
from paritycheck.hooks.boot.settings import Settings
from paritycheck.paired.children import Child, child, common_environment
from paritycheck.paired.engine.client import (
    LOGS,
    STEP_FUNCTION,
    RunningEngine,
    count_records,
    require_records,
    start_engine,
)
from paritycheck.paired.mailbox import READY, START, TrainerStart, post, receive
from paritycheck.paired.recipe.load import settings_of, stored_text
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.private import recipe_setting, setting

Say = Callable[[str], None]


def run_recipe(recipe: Recipe, capture: Settings, say: Say) -> None:
    if recipe.model:
        say(_redacted(f"Finding {recipe.model}", recipe))
    try:
        with start_engine(recipe, capture) as engine:
            run_trainer(engine, recipe, capture, say)
    except InputError as error:
        raise InputError(_redacted(str(error), recipe)) from None
    finally:
        # An engine logs its arguments, and the logs are a part of the dump.
        for log in Path(capture.out, LOGS).glob("*.log"):
            text = log.read_bytes().decode(errors="surrogateescape")
            if (redacted := _redacted(text, recipe)) != text:
                write_whole(log, redacted.encode(errors="surrogateescape"))


def _redacted(text: str, recipe: Recipe) -> str:
    """The text, less the values that a dump withholds of the recipe."""
    given = [value for key, value in settings_of(recipe).items() if recipe_setting(key, value) != value]
    for value in sorted(_texts(given), key=len, reverse=True):
        # A very short value would also match within other words.
        text = text.replace(value, setting(value)) if len(value) > 3 else text
    return text


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def run_trainer(engine: RunningEngine, recipe: Recipe, capture: Settings, say: Say) -> None:
    """Train against a running engine. The trainer's records go to `capture.out`, which may be the engine's."""
    assert engine.serves(recipe)
    out = Path(capture.out)
    variables = {
        **common_environment(recipe, recipe.train.threads),
        **environment(replace(capture, side="train", taps=(*capture.taps, STEP_FUNCTION))),
    }
    with (
        _unfinished(out),
        child("trainer", "paritycheck.paired.trainer.torchrun", lambda _: variables, out / LOGS) as trainer,
    ):
        write_whole(out / schema.RECIPE_FILE, stored_text(recipe).encode())
        post(trainer.mailbox / START, TrainerStart(recipe, str(engine.host.mailbox / "model")))
        _loop(engine, trainer, recipe, out, say)


@contextmanager
def _unfinished(out: Path) -> Iterator[None]:
    """A run that stops early must not pass on its first rollout alone, where B is still zero."""
    marker = out / schema.PAIRED_MARKER
    marker.write_text("the paired run did not finish\n", encoding="utf-8")
    yield
    marker.unlink()


def _loop(engine: RunningEngine, trainer: Child, recipe: Recipe, out: Path, say: Say) -> None:
    def watch() -> None:
        engine.host.check()
        trainer.check()

    if not engine.jobs:
        say(f"Starting the engine and {recipe.train.ranks} trainer ranks ({recipe.family}, {recipe.dtype})")
    receive(engine.host.mailbox / READY, bool, watch)
    count, updates = recipe.rollout.count, 0
    for index in range(count):
        adapters = receive(trainer.mailbox / f"adapters-{index}", dict[str, str], watch)
        say(f"Rollout {index + 1} of {count}: sampling {recipe.rollout.samples} trajectories")
        samples = engine.roll_out(recipe, index, adapters, watch)
        _log(out, "rollout", index, _reward_metrics(samples.rewards))
        before = count_records(out)
        post(trainer.mailbox / f"rollout-{index}", str(samples.path))
        for metrics in receive(trainer.mailbox / f"metrics-{index}", list[dict[str, float]], watch):
            updates += 1
            _log(out, "train", float(updates), metrics)
            gap, norm = metrics["log_prob_mean_abs_diff"], metrics["grad_norm"]
            say(f"Update {updates}: log-prob gap {gap:.1e}, gradient norm {norm:.1e}")
            if norm == 0:
                say("The gradient is zero, so this update tests no weight sync. Use a reward that varies in a group.")
        if index == 0:
            require_records(out, before, trainer)
    if trainer.process.wait():
        raise trainer.failure()


def _reward_metrics(rewards: list[float]) -> dict[str, float]:
    return {
        "reward/raw_mean": statistics.fmean(rewards),
        "reward/raw_median": statistics.median(rewards),
        "reward/raw_std": statistics.pstdev(rewards),
        "reward/raw_num_samples": float(len(rewards)),
    }


def _log(out: Path, group: str, step: float, metrics: dict[str, float]) -> None:
    line = {f"{group}/{name}": value for name, value in {"step": step, **metrics}.items()}
    with (out / schema.METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step_key": f"{group}/step", **line}) + "\n")
