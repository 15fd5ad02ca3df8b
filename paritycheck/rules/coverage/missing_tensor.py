"""missing-tensor: of two sets of plain tensor files, only one has a name."""

from collections.abc import Sequence

from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.rules.rule import Rule
from paritycheck.words import listed


def missing_tensors(side: str, names: Sequence[str]) -> Entry:
    finding = Finding(
        cause=RULE.id,
        site=names[0],
        confidence="confirmed",
        summary=f"Only the {side} side has {listed(names)}.",
        fix="Save the same tensors, under the same names, on both sides.",
    )
    return fault(finding, scope="run")


RULE = Rule(
    id="missing-tensor",
    title="Of two sets of tensor files, only one has some name.",
    evidence="Files that other programs wrote are compared by name, and no waiver covers a tensor that is missing.",
    fix="Save the same tensors, under the same names, on both sides.",
    unacceptable="a tensor that is missing was not checked",
    rank=90,
)
