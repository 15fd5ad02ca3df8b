"""Ask the rules about one symptom. The first that explains it gives the finding."""

from paritycheck.explain.switches import name_switches
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import Symptom
from paritycheck.result import Finding
from paritycheck.rules.registry import explainers


def explain(case: Case, symptom: Symptom) -> Finding | None:
    finding = next(filter(None, (ask(case, symptom) for ask in explainers())), None)
    return finding and name_switches(case, symptom, finding)
