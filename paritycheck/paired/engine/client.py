"""The engine as the run sees it: it makes rollouts, and can serve one trainer after another."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import msgspec

from paritycheck.dump.contents import contents_of
from paritycheck.dump.engines import SGLANG, VLLM_OMNI
from paritycheck.errors import InputError
from paritycheck.hooks.boot.launch import environment
from paritycheck.hooks.boot.settings import Settings
from paritycheck.paired.children import Child, child, common_environment
from paritycheck.paired.engine.omni_sampler import OFFLINE
from paritycheck.paired.engine.sglang_plugin import ENGINE_VARIABLE
from paritycheck.paired.mailbox import START, EngineStart, Job, post, receive
from paritycheck.paired.recipe.model import model_folder
from paritycheck.paired.recipe.schema import Recipe

LOGS = "logs"
STEP_FUNCTION = "paritycheck.paired.step:sde_step_with_logprob"
# Each engine's package, and how to get it.
_PACKAGES = {
    SGLANG: ("sglang", "Install paritycheck[paired], or run `make setup`."),
    VLLM_OMNI: (
        "vllm_omni",
        "Install vllm-omni and peft, or run `make setup-omni` and use .venv-omni/bin/paritycheck.",
    ),
}


@dataclass(frozen=True)
class Samples:
    path: Path
    rewards: list[float]


@dataclass
class RunningEngine:
    recipe: Recipe
    host: Child
    out: Path
    jobs: int = 0
    # The latest first rollout, and what it was made from.
    first: tuple[bytes, Samples] | None = None

    def serves(self, recipe: Recipe) -> bool:
        return _start_settings(recipe) == _start_settings(self.recipe)

    def roll_out(self, recipe: Recipe, index: int, adapters: Mapping[str, str], watch: Callable[[], None]) -> Samples:
        # Only a first rollout can be used again: a later one would predate its trainer's update, and not be judged.
        key = _rollout_key(recipe, adapters)
        if index == 0 and self.first and self.first[0] == key:
            return self.first[1]
        number, self.jobs = self.jobs, self.jobs + 1
        path = self.host.mailbox / f"samples-{number}.pt"
        post(self.host.mailbox / f"job-{number}", Job(recipe, index, dict(adapters), str(path)))
        samples = Samples(path, receive(self.host.mailbox / f"done-{number}", list[float], watch))
        if number == 0:
            require_records(self.out, 0, self.host)
        if index == 0:
            self.first = key, samples
        return samples


def _start_settings(recipe: Recipe) -> tuple[object, ...]:
    model = recipe.family, recipe.model, recipe.random_dit
    return *model, recipe.dtype, recipe.device, recipe.engine, recipe.lora.merge_dtype


def _rollout_key(recipe: Recipe, adapters: Mapping[str, str]) -> bytes:
    key = hashlib.sha256(msgspec.json.encode([recipe.seed, recipe.rollout, recipe.lora]))
    for path in adapters.values():
        key.update(Path(path).read_bytes())
    return key.digest()


def count_records(out: Path) -> int:
    return sum(1 for folder in contents_of(out).process_folders for _ in folder.glob("[0-9]*.safetensors"))


def require_records(out: Path, before: int, source: Child) -> None:
    if count_records(out) == before:
        raise InputError(
            f"The {source.name} ran, but nothing was captured from it. Install paritycheck into the environment that "
            f"holds the engine, and check any --model filter. Its log is {source.log}."
        )


@contextmanager
def start_engine(recipe: Recipe, capture: Settings) -> Iterator[RunningEngine]:
    """Start the engine without waiting for it, so that a trainer can start meanwhile."""
    package, advice = _PACKAGES[recipe.engine.name]
    if missing := [name for name in ("torch", "diffusers", "peft", package) if find_spec(name) is None]:
        raise InputError(f"The paired run needs {', '.join(missing)}. {advice}")
    source = str(model_folder(recipe.model)) if recipe.model else None
    out = Path(capture.out)

    def variables(mailbox: Path) -> dict[str, str]:
        common = common_environment(recipe, recipe.engine.threads)
        if recipe.engine.name == VLLM_OMNI:
            # It has no step of its own for RL, so its pipeline calls ours.
            return common | OFFLINE | environment(replace(capture, side="rollout", taps=(*capture.taps, STEP_FUNCTION)))
        return {
            **common,
            **environment(replace(capture, side="rollout")),
            "SGLANG_DIFFUSION_LORA_MERGE_FP32": str(int(recipe.lora.merge_dtype == "fp32")),
            ENGINE_VARIABLE: str(mailbox),
        }

    with child("engine", "paritycheck.paired.engine.host", variables, out / LOGS) as host:
        post(host.mailbox / START, EngineStart(recipe, source))
        yield RunningEngine(recipe, host, out)
