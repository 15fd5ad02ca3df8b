"""The one list of rules. `--accept`, `paritycheck explain` and docs/rules.md are made from it."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import numpy as np

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Explain, Needs, Rule

# The folders, in the order in which their entries are reported, each with its heading.
GROUPS = {
    "coverage": "What was captured",
    "inputs": "The model's inputs",
    "forward": "The forward pass",
    "weights": "Weights and adapters",
    "step": "The denoising step",
    "nft": "Negative-aware fine-tuning (NFT)",
    "loss": "The loss",
    "update": "Gradients and updates",
    "standard": "Standards and metrics",
}


@cache
def rules_of(group: str) -> tuple[Rule, ...]:
    package = import_module(f"paritycheck.rules.{group}")
    modules = (import_module(f"{package.__name__}.{module.name}") for module in iter_modules(package.__path__))
    return tuple(sorted((m.RULE for m in modules if hasattr(m, "RULE")), key=lambda rule: (rule.rank, rule.id)))


@cache
def rules() -> dict[str, Rule]:
    return {rule.id: rule for group in GROUPS for rule in rules_of(group)}


def nearest_id(given: str, *others: str) -> str:
    return get_close_matches(given[:100], [*rules(), *others], n=1, cutoff=0)[0]


@cache
def explainers() -> tuple[Explain, ...]:
    turns = [turn for rule in rules().values() for turn in rule.explains.items()]
    return tuple(explain for _, explain in sorted(turns, key=lambda turn: turn[0]))


def run_checks(case: Case) -> list[Entry]:
    paired = bool(case.judgement.matching.pairs)
    has: dict[Needs, bool] = {
        "nothing": True,
        "pairs": paired,
        "rollout": paired and case.is_training,
        "training": bool(case.training.jobs),
    }

    def entries() -> Iterator[Entry]:
        for rule in (rule for rule in rules().values() if has[rule.needs]):
            yield from (entry for check in rule.checks for entry in check(case))

    # A run's numbers may be anything, NaN included.
    with np.errstate(all="ignore"):
        return list(entries())
