"""What each side ran, and where in its code a finding lies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import PurePath

from paritycheck.dump.schema import RECIPE_FILE
from paritycheck.dump.sites import is_input, is_step, parent_of, without_item
from paritycheck.measure.case import Case
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.stage import Pairing
from paritycheck.private import ARGUMENTS, shell_line
from paritycheck.result import Finding, Origin, Place, Result


def origins(pairing: Pairing) -> tuple[Origin, ...]:
    found = []
    for side, events in zip(pairing.sides, pairing.events, strict=True):
        if calls := [event for event in events if event.record.kind == "call"]:
            call = next((call for call in calls if call.record.grad), calls[0])
            dump = next(sides.dump for sides in pairing.split if call.folder in sides.dump.folders)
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


def locate(result: Result, case: Case) -> Result:
    """Give each finding its places in the code of both sides."""
    return replace(
        result, findings=tuple(replace(found, places=tuple(_places(case, found))) for found in result.findings)
    )


def _places(case: Case, finding: Finding) -> Iterator[Place]:
    judgement, site = case.judgement, finding.site
    if is_step(site) and judgement.step_pairs:
        faulty = (
            *(pair for pair in judgement.judged_steps if site in pair.unequal),
            *(g.pair for g in judgement.unexplained),
        )
        pair = faulty[0] if faulty else judgement.step_pairs[0]
        for side, step in zip(case.sides, (pair.left, pair.right), strict=True):
            if step.event.record.place:
                yield Place(side=side, what="step", location=step.event.record.place)
        return
    groups = sorted(judgement.matching.groups, key=lambda group: not _differs(group, site))
    for place, side in enumerate(case.sides if groups else ()):
        row = (groups[0].pairs[0].left, groups[0].pairs[0].right)[place]
        sources = {groups[0].plan.renames[place](module.path): module.source for module in row.event.layout.modules}
        path = site if site in sources and not is_input(site) else None
        # One of torch's own layers is found through the module that calls it.
        while path and not sources.get(path):
            path = parent_of(path)
        if path is not None and (source := sources.get(path)):
            yield Place(side=side, what="forward", location=source)
        elif row.record.place:
            yield Place(side=side, what="call", location=row.record.place)


def _differs(group: Group, site: str) -> bool:
    return any(
        without_item(name) == site and not equal for name, equal in zip(group.plan.sites, group.equal, strict=True)
    )
