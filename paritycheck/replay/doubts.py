"""What a replay could not settle, and how the user can."""

from dataclasses import dataclass, field
from functools import lru_cache

from paritycheck.dump.opened import Dump
from paritycheck.measure.case import Case
from paritycheck.private import shell_line
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.coverage import not_replayed
from paritycheck.run.again import Changes

EVERY_VALUE: Changes = {"--values": ["all"]}
# A budget that left something out is raised to this many times the dumps' size.
_MORE = 8


@dataclass(frozen=True)
class Doubt:
    """With neither `dump` nor `compare`, no command settles it, and the text says what does."""

    text: str
    # The flags with which to capture the run again.
    dump: Changes | None = None
    # Or the flags with which to judge the same dumps again.
    compare: dict[str, str] = field(default_factory=dict)
    # The new capture must see inside compiled code.
    uncompiled: bool = False

    def entry(self, case: Case) -> Entry:
        return doubt(not_replayed.RULE.id, self.text, command=self._command(case))

    def _command(self, case: Case) -> str | None:
        if self.dump is not None:
            command = case.again(self.dump)
            return f"(export TORCH_COMPILE_DISABLE=1; {command})" if self.uncompiled else command
        if not self.compare:
            return None
        before = ("", *case.flags)
        kept = [word for word, last in zip(case.flags, before, strict=False) if not {word, last} & {*self.compare}]
        added = [word for pair in self.compare.items() for word in pair]
        return shell_line(["paritycheck", "compare", *(str(dump.path) for dump in case.run.dumps), *kept, *added])


@lru_cache(maxsize=2)
def thinned(text: str, dumps: tuple[Dump, ...]) -> Doubt:
    size = sum(file.stat().st_size for dump in dumps for file in dump.path.rglob("*.safetensors"))
    return Doubt(text, {"--budget": [f"{_MORE * (1 + (size >> 30))}GiB"]})


class NotReplayable(Exception):
    def __init__(self, cause: str, dump: Changes | None = None, compare: dict[str, str] | None = None) -> None:
        super().__init__(cause)
        self.doubt = Doubt(f"The differences could not be replayed: {cause}", dump, compare or {})


def needs_model(cause: str) -> NotReplayable:
    advice = "Give --model MODULE:CLASS, naming the class or a function that returns the model as the trainer builds it"
    return NotReplayable(f"{cause}. {advice}", compare={"--model": "MODULE:CLASS"})
