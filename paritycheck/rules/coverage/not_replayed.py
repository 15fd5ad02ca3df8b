"""not-replayed: the replay behind `--accept` could not settle a difference. `paritycheck.replay` gives its entries."""

from paritycheck.rules.rule import Rule

RULE = Rule(
    id="not-replayed",
    effect="doubt",
    title="Under `--accept`, a difference could not be shown to be of an accepted kind.",
    evidence="The replay could not run a part of the model again, or the dump lacks the values or the weights that "
    "it needs.",
    fix="The message names the capture or the option that settles it.",
    rank=60,
)
