"""Where in each side's code a finding lies."""

from collections.abc import Iterator
from dataclasses import replace

from paritycheck.dump.sites import is_input, is_step, parent_of, without_item
from paritycheck.measure.case import Case
from paritycheck.pairing.sites.groups import Group
from paritycheck.result import Finding, Place
from paritycheck.result.entry import Entry


def locate(case: Case, entry: Entry) -> Entry:
    """Give a finding its places in the code of both sides, and a recipe's keys. Give a doubt its command."""
    if entry.effect == "doubt" and entry.text and not entry.command:
        entry = replace(entry, command=case.again())
    if (finding := entry.finding) is None or entry.scope == "standard":
        return entry
    flags = " ".join(f"--set {key}={value}" for key, value in finding.settings.items())
    fix = f"{finding.fix} For this recipe, give {flags}." if flags and case.is_recipe else finding.fix
    return replace(entry, finding=replace(finding, fix=fix, places=tuple(_places(case, finding))))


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
