"""The rules' pages. `python -m paritycheck.rules.pages` prints docs/rules.md."""

from collections.abc import Iterator

from paritycheck.rules.registry import GROUPS, rules_of
from paritycheck.rules.rule import Rule

_VERDICTS = {"fault": "mismatch", "doubt": "inconclusive", "warning": "warning", "note": "note"}
_INTRODUCTION = """# Rules

Every finding, doubt and warning comes from one of these rules, and names it by its id. `paritycheck explain RULE`
prints a rule's section, and `--accept RULE` lets its entries pass. This page is generated from the rules' files."""


def outcome(rule: Rule) -> str:
    return _VERDICTS[rule.effect]


def paragraphs(rule: Rule) -> Iterator[str]:
    yield f"{rule.title} Outcome: {outcome(rule)}."
    yield rule.evidence
    if rule.healthy:
        yield f"Healthy look-alikes: {rule.healthy}"
    if rule.fix:
        yield f"Fix: {rule.fix}"
    if rule.unacceptable:
        yield f"`--accept` does not take this rule: {rule.unacceptable}."


def _blocks() -> Iterator[str]:
    yield _INTRODUCTION
    rows = (f"| [`{r.id}`](#{r.id}) | {outcome(r)} | {r.title} |" for group in GROUPS for r in rules_of(group))
    yield "\n".join(["| Rule | Outcome | What it finds |", "|---|---|---|", *rows])
    for group, heading in GROUPS.items():
        yield f"## {heading}"
        for rule in rules_of(group):
            yield f"### {rule.id}"
            yield from paragraphs(rule)


def markdown() -> str:
    return "\n\n".join(_blocks()) + "\n"


if __name__ == "__main__":
    print(markdown(), end="")
