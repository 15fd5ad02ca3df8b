"""Run, diagnose, change the recipe as the findings say, and run again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from paritycheck.errors import InputError
from paritycheck.hooks.boot.launch import prepare
from paritycheck.hooks.boot.settings import Settings
from paritycheck.paired.engine.client import RunningEngine, start_engine
from paritycheck.paired.recipe.load import changed, recipe_text, settings_of
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.paired.run import Say, run_trainer

if TYPE_CHECKING:
    from paritycheck.result import Finding, Result

# Given the recipe, and the engine's dump and the trainer's.
Compare = Callable[[Recipe, Sequence[Path]], "Result"]
MAX_ROUNDS = 10


@dataclass(frozen=True)
class Change:
    key: str
    old: str
    new: str
    finding: Finding

    def __str__(self) -> str:
        finding = self.finding
        return f"{self.key}: {self.old} -> {self.new}, for {finding.cause} at {finding.site} ({finding.confidence})"


@dataclass(frozen=True)
class Alignment:
    # The recipe of the last run, and that run's result and dumps.
    recipe: Recipe
    result: Result
    dumps: tuple[Path, Path]
    changes: tuple[Change, ...]
    rounds: int

    def text(self) -> str:
        notes = [f"Written by paritycheck align. Its last run's verdict: {self.result.verdict}.", *self.changes]
        return "".join(f"# {note}\n" for note in notes) + recipe_text(self.recipe)


def align_recipe(
    recipe: Recipe, folder: Path, compare: Compare, say: Say, engine: RunningEngine | None = None
) -> Alignment:
    """Each round's dump goes into `folder`. An engine serves until a change needs another."""
    tried: list[Recipe] = []
    changes: list[Change] = []
    with ExitStack() as running:
        while True:
            tried.append(recipe)
            say(f"Round {len(tried)}")
            if engine is None or not engine.serves(recipe):
                running.close()
                engine = running.enter_context(start_engine(recipe, _capture(folder / f"engine-{len(tried)}")))
            capture = _capture(folder / f"trainer-{len(tried)}")
            run_trainer(engine, recipe, capture, say)
            dumps = engine.out, Path(capture.out)
            result = compare(recipe, dumps)
            say(f"{result.verdict}: {result.tensors.bit_exact} of {result.tensors.compared} tensors bit-exact")
            following, made = next_recipe(recipe, result.standing, tried)
            if result.verdict != "mismatch" or not made or len(tried) == MAX_ROUNDS:
                return Alignment(recipe, result, dumps, tuple(changes), len(tried))
            for change in made:
                say(f"Changing {change}")
            recipe = following
            changes += made


def _capture(out: Path) -> Settings:
    return Settings(out=str(prepare(out)))


def next_recipe(recipe: Recipe, findings: Sequence[Finding], tried: Sequence[Recipe]) -> tuple[Recipe, list[Change]]:
    """Take the confirmed findings' settings. Likely ones wait, since they may vanish with a confirmed one."""
    for confidence in ("confirmed", "likely"):
        following, made = recipe, list[Change]()
        for finding in findings:
            if finding.confidence != confidence:
                continue
            # Findings come in order of importance, so the first to name a key keeps it.
            wanted = {key: value for key, value in finding.settings.items() if all(key != c.key for c in made)}
            try:
                candidate = changed(following, [f"{key}={value}" for key, value in wanted.items()])
            except InputError:
                continue
            before, after = settings_of(following), settings_of(candidate)
            made += [
                Change(key, _as_set(before.get(key, "unset")), value, finding)
                for key, value in wanted.items()
                if before.get(key) != after[key]
            ]
            following = candidate
        if following not in tried:
            return following, made
    return recipe, []


def _as_set(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_set, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
