"""role: the calls do not show which input is the model's latent, or its timestep."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.model.roles import open_role_text
from paritycheck.result.entry import Entry, doubt
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    views = {event.table.view for events in case.judgement.matching.pairing.events for event in events}
    return (doubt(RULE.id, text) for text in sorted({open_role_text(view) for view in views if view.open_role}))


RULE = Rule(
    id="role",
    effect="doubt",
    title="It cannot be told which input is the model's latent, or its timestep.",
    evidence="Several inputs have one number for each sample and change together from call to call, and none is named "
    "as a timestep is. Or the output does not have the shape of the input that was taken for the latent.",
    healthy="Of several such numbers, the only one that changes along a trajectory is the timestep.",
    fix="Capture again with `--role ARGUMENT=timestep` or `--role ARGUMENT=latent`.",
    checks=(_check,),
    rank=0,
)
