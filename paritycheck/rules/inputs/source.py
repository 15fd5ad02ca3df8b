"""An editing model's latent input, of which the two sides share only the part that is generated."""

from paritycheck.dump.sites import input_name
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import Symptom, UnequalInput
from paritycheck.model.parts import shared_range, squeezed
from paritycheck.result import Finding


def other_source(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalInput):
        return None
    view, index = symptom.view, symptom.index
    site = view.plan.sites[index]
    values = view.plan.values(view.pair, index) if site in view.pair.left.view.latents else None
    if values is None or (shared := shared_range(*values)) is None:
        return None
    shapes = [squeezed(one.shape) for one in values]
    rests = [shape[shared.axis] - shared.length for shape in shapes]
    unit = "tokens" if (shared.axis, len(shapes[0])) == (0, 2) else "channels or frames"
    where = "after" if shared.is_first else "before"
    if all(rests):
        how = f"those {where} them differ"
    else:
        lacking, having = case.who[::-1] if rests[0] else case.who
        how = f"the {lacking}'s input lacks the {max(rests)} that the {having}'s has {where} them"
    return Finding(
        cause="input-value",
        site=site,
        confidence="confirmed",
        summary=f"{shared.length} {unit} are equal, and {how}: {case.both(*(list(one.shape) for one in values))}. "
        "An editing model has its source there.",
        fix=f"Join the same source {unit} to the latent in the {case.who[0]}'s {input_name(site)} as the {case.who[1]} "
        "does, with their positions.",
    )
