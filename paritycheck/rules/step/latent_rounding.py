"""latent-rounding: the trainer's step is given another latent, or next latent, than the rollout stored."""

from paritycheck.dump.sites import DRAWN, NEXT, SAMPLE
from paritycheck.measure.case import Case, size_of
from paritycheck.measure.modules.symptoms import (
    Symptom,
    UnequalStep,
)
from paritycheck.numerics.casts import relate
from paritycheck.result import Finding
from paritycheck.rules.rule import Rule


def explain(case: Case, symptom: Symptom) -> Finding | None:
    if not isinstance(symptom, UnequalStep) or symptom.site not in (SAMPLE, NEXT):
        return None
    step, site = symptom.step, symptom.site
    values = step.values(site)
    relation = relate(*values) if values else None
    what = "next latent that is scored" if site == NEXT else "latent that the step starts from"
    ours, drawn = step.left.site(site), step.right.site(DRAWN)
    if ours is not None and drawn is not None and site == NEXT and ours.digest == drawn.digest:
        summary, rounded, exact = (
            f"The {what} is the one that was drawn, and the rollout went on from a rounded copy.",
            True,
            True,
        )
    elif relation is not None:
        summary, rounded, exact = (
            f"The {what} is not the one stored. {relation.sentence(case.who)}",
            True,
            relation.exact,
        )
    else:
        summary, rounded, exact = (
            f"The {what} is not the one stored, and no cast explains it.",
            False,
            values is not None,
        )
    return Finding(
        cause=("latent-rounding" if site == NEXT else "input-cast") if rounded else "input-value",
        site=site,
        confidence="confirmed" if exact else "likely",
        summary=summary,
        fix=f"Give the {case.who[0]}'s step the very {'next ' * (site == NEXT)}latent that the {case.who[1]} went on "
        "from in this sample. Store the trajectory after any rounding, and do not cast it again.",
        evidence=size_of(*values) if values else (),
    )


RULE = Rule(
    id="latent-rounding",
    title="The trainer scores a cast of the next latent that the rollout stored.",
    evidence="The next latent that the trainer's step is given is compared with the one that the rollout went on from.",
    healthy="The rollout's own rounding of what it drew is no difference between the sides. "
    "`rounded-after-scoring` judges that.",
    fix="Keep the trajectory as it was stored.",
    explains={60: explain},
)
