"""idle-window: a window of a long run in which there is nothing to judge."""

from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule
from paritycheck.run.run import Run


def idle_window(run: Run) -> Entry:
    if run.is_missed:
        return doubt(RULE.id, "the engine captured none of the latents that this window trained")
    return doubt(RULE.id, "this window holds no on-policy row that both sides kept")


RULE = Rule(
    id="idle-window",
    effect="doubt",
    title="A window of a long run has nothing to judge.",
    evidence="It is `missed` if the engine captured none of the latents that it trained, and `empty` if it has no "
    "on-policy row that both sides kept.",
    healthy="The two sides open their windows apart, so some are idle. They keep a run from passing only if no "
    "later window is judged.",
    fix="Copy in every host's folders, and give both sides the same `--every`.",
    rank=70,
)
