"""What each side ran."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import PurePath

from paritycheck.dump.schema import RECIPE_FILE
from paritycheck.pairing.stage import Pairing
from paritycheck.private import ARGUMENTS, shell_line
from paritycheck.result import Origin


def origins(pairing: Pairing) -> tuple[Origin, ...]:
    found = []
    for side, events in zip(pairing.sides, pairing.events, strict=True):
        if calls := [event for event in events if event.record.kind == "call"]:
            call = next((call for call in calls if call.record.grad), calls[0])
            dump = next(sides.dump for sides in pairing.run.split if call.folder in sides.dump.folders)
            recipe = dump.path / RECIPE_FILE
            started = min(event.folder.process.started for event in calls)
            origin = Origin(
                side=side,
                command=f"the recipe {recipe}"
                if recipe.is_file()
                else _program(dump.command or [], call.folder.process.command),
                model=call.layout.model.rpartition(".")[2],
                date=datetime.fromtimestamp(started // 10**9, timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
                libraries=call.folder.process.libraries,
            )
            found.append(origin)
    return tuple(found)


def _program(given: Sequence[str], own: Sequence[str]) -> str:
    """The command that the user gave says more than that of a worker, unless it names only a launcher."""
    given = given[given.index("--") + 1 :] if "--" in given else given
    launcher, worker = ([PurePath(word).name for word in words if word != ARGUMENTS] for words in (given, own))
    if len(launcher) > 1:
        return shell_line(launcher)
    return shell_line(worker) + (f" under {shell_line(launcher)}" if launcher and launcher != worker[:1] else "")
