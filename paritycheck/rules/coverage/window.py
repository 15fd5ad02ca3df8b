"""window: one window of a long run fails, or its last windows could not be judged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.result import Finding
from paritycheck.result.entry import Entry, doubt, fault, note
from paritycheck.result.windows import Outcome, WindowVerdict
from paritycheck.rules.coverage import idle_window
from paritycheck.rules.rule import Rule


def window_entries(windows: Sequence[WindowVerdict], engine_went_on: bool) -> Iterator[Entry]:
    """What only its windows show of a run."""
    if bad := next((window for window in windows if window.outcome == "mismatch"), None):
        why = f"{bad.cause} at {bad.site}" if bad.cause else bad.reason
        summary = f"Judged alone, {bad.name} is a mismatch: {why}"
        fix = "Run `paritycheck watch --once --exit-on-mismatch` on the dump, which prints that window's own report."
        finding = Finding(cause=RULE.id, site=bad.site or "capture", confidence="confirmed", summary=summary, fix=fix)
        yield replace(fault(finding, scope="run"), is_consequence=True)
    if not (missed := [window for window in windows if window.outcome == "missed"]):
        return
    if engine_went_on and not any(window.rows for window in windows if window.number > missed[-1].number):
        yield doubt(
            idle_window.RULE.id,
            f"The engine went on sampling, yet none of its latents were trained in {missed[-1].name}. Either the "
            "trainer changes its latents, or an engine that feeds it is missing. Copy in every host's folders",
        )
    else:
        text = f"The engine's capture missed {len(missed)} of the trainer's windows, the first being {missed[0].name}."
        yield note(idle_window.RULE.id, text)


def watched_entries(outcomes: Sequence[Outcome]) -> Iterator[Entry]:
    """For `watch`, which never has the whole run before it."""
    if "mismatch" in outcomes:
        yield Entry(rule=RULE.id, effect="fault")
    # A run whose last windows were all missed has not been seen to be well.
    if "inconclusive" in outcomes or next((o for o in reversed(outcomes) if o != "empty"), "missed") == "missed":
        yield Entry(rule=idle_window.RULE.id, effect="doubt")


RULE = Rule(
    id="window",
    title="One window of a long run is a mismatch when it is judged alone.",
    evidence="A fault that begins late can drown in the run as a whole, so each window under `--every` is also "
    "judged by itself.",
    fix="`paritycheck watch --once --exit-on-mismatch DUMP` prints that window's own report.",
    unacceptable="it stands for another rule's finding. Accept that rule instead",
    rank=70,
)
