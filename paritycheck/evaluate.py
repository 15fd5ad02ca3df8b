"""Compare our own dumps. Each stage is a folder, and hands the next one typed value."""

from collections.abc import Sequence
from dataclasses import dataclass

from paritycheck.explain.diagnose import diagnose
from paritycheck.measure.case import Case, gather
from paritycheck.measure.facts import summarise
from paritycheck.measure.judgement import judge
from paritycheck.measure.loss.training import follow_loss
from paritycheck.pairing.sites.groups import match_sites
from paritycheck.pairing.stage import pair_rows
from paritycheck.progress import Progress
from paritycheck.result import Result
from paritycheck.run.sides import Sides


@dataclass(frozen=True)
class Comparison:
    result: Result
    # The pairs and values behind it, for what looks further.
    evidence: Case


def compare_dumps(split: Sequence[Sides], clip_range: float, progress: Progress) -> Comparison:
    pairing = pair_rows(split, progress)
    matching = match_sites(pairing, progress)
    judgement = judge(matching, progress)
    case = gather(judgement, clip_range)
    findings = diagnose(case)
    return Comparison(follow_loss(case, summarise(case, findings), clip_range), case)
