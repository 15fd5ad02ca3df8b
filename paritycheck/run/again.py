"""The commands that capture a run once more, and judge the new dumps."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from paritycheck.dump.opened import Dump
from paritycheck.dump.schema import RECIPE_FILE
from paritycheck.private import ARGUMENTS, shell_line

# A budget that was spent is raised this many times, where the default one would not be as large.
_MORE, _SURELY_WITHIN_THE_DEFAULT = 4, 1 << 30

# The values of each flag of `dump` that is to change. A flag without any is left out.
Changes = Mapping[str, Sequence[str]]


def capture_again(dumps: Sequence[Dump], changes: Changes, judged_by: Sequence[str]) -> str:
    """`judged_by` are the flags of `compare`."""
    ordered = sorted(dumps, key=lambda dump: min(folder.process.started for folder in dump.folders))
    outs = [_unused_beside(dump.path) for dump in ordered]
    commands = [["dump", "--out", out, *_words(dump, changes)] for dump, out in zip(ordered, outs, strict=True)]
    return " && ".join(shell_line(["paritycheck", *words]) for words in (*commands, ["compare", *outs, *judged_by]))


def _unused_beside(path: Path) -> str:
    path = path if path.name not in ("", "..") else path.resolve()
    return str(next(free for n in count(2) if not (free := path.with_name(f"{path.name}-{n}")).exists()))


def _words(dump: Dump, changes: Changes) -> list[str]:
    recipe = dump.path / RECIPE_FILE
    # A dump that `env` or `attach` began does not know the command that ran.
    words = [str(recipe)] if recipe.is_file() else dump.command or ["--", ARGUMENTS]
    end = words.index("--") if "--" in words else 0
    kept, dropping = [], False
    for word in words[:end]:
        dropping = word in changes if word.startswith("--") else dropping
        kept += [word] * (not dropping)
    new = [word for flag, values in {**_larger_budget(dump), **changes}.items() for v in values for word in (flag, v)]
    return [*new, *kept, *words[end:]]


def _larger_budget(dump: Dump) -> Changes:
    if not any(folder.capped for folder in dump.folders):
        return {}
    spent = sum(file.stat().st_size for folder in dump.folders for file in folder.path.iterdir())
    return {"--budget": [f"{_MORE * -(-spent // (1 << 30))}GiB"]} if _MORE * spent > _SURELY_WITHIN_THE_DEFAULT else {}
