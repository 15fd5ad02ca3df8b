"""`paritycheck explain`: one rule's page, or the list of rules."""

import textwrap
from typing import Annotated

import typer

from paritycheck.errors import InputError

_WIDTH = 80


def explain(
    rule: Annotated[str | None, typer.Argument(metavar="[RULE]", help="A finding's cause.", show_default=False)] = None,
) -> None:
    """Print what a rule checks, what looks the same and is healthy, and the fix. Without a rule, list them all."""
    from paritycheck.rules.pages import outcome, paragraphs
    from paritycheck.rules.registry import GROUPS, nearest_id, rules, rules_of

    if rule is None:
        column = max(map(len, rules())) + 2
        for group, heading in GROUPS.items():
            print(heading)
            for each in rules_of(group):
                first, rest = f"  {each.id:{column}}", " " * (column + 2)
                print(
                    textwrap.fill(
                        f"{each.title} ({outcome(each)})", _WIDTH, initial_indent=first, subsequent_indent=rest
                    )
                )
        print("\n`paritycheck explain RULE` prints one rule's page.")
    elif rule in rules():
        print(rule, *(textwrap.fill(text, _WIDTH) for text in paragraphs(rules()[rule])), sep="\n\n")
    else:
        raise InputError(
            f"{rule[:100]!r} is no rule. The nearest is {nearest_id(rule)!r}, and `paritycheck explain` lists them all."
        )
