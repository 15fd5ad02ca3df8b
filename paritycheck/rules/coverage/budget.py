"""budget: the capture stopped before the run did."""

from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, warning
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    folders = [folder for sides in case.run.split for folder in sides.dump.folders]
    if capped := [folder for folder in folders if folder.capped]:
        kinds = Counter(event.record.kind for event in min(capped, key=lambda folder: len(folder.events)).events)
        summary = (
            f"Capture stopped before the run did: the byte budget was spent after {kinds['call']} calls and "
            f"{kinds['update']} updates. The rest of the run may be as healthy, or not: nothing later was checked."
        )
        fix = "Raise --budget, or thin the capture with --rows."
        yield warning(Finding(cause=RULE.id, site="capture", confidence="confirmed", summary=summary, fix=fix), "run")


RULE = Rule(
    id="budget",
    effect="warning",
    needs="pairs",
    title="The byte budget stopped the capture before the run ended.",
    evidence="The verdict covers what was captured, and the report's first line says where that ends.",
    healthy="Most long runs are meant to be checked only at their start.",
    fix="Raise `--budget`, thin the capture with `--rows`, or use `--every`.",
    checks=(_check,),
    rank=80,
)
