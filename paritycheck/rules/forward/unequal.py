"""unequal: a site has tensors that are not bit-exact."""

from collections.abc import Sequence

from paritycheck.result import Site
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import ONLY_SAYS_THAT_VALUES_DIFFER, Rule


def unequal_sites(sites: Sequence[Site]) -> list[Entry]:
    return [Entry(rule=RULE.id, effect="fault", scope="site", site=s.site) for s in sites if s.bit_exact < s.compared]


RULE = Rule(
    id="unequal",
    title="A tensor's bits, dtype or shape differ between the sides.",
    evidence="A changed dtype counts, and so does the sign of a zero. One fault makes thousands of tensors "
    "unequal, so the findings name only the places where a difference begins, each under the rule that "
    "explains it.",
    fix="Follow the first finding.",
    unacceptable=ONLY_SAYS_THAT_VALUES_DIFFER,
    rank=0,
)
