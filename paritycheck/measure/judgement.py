"""Judge the rows and steps, and draw up the ledger."""

from dataclasses import dataclass
from itertools import chain

from paritycheck.measure.gaps import Unexplained, unexplained_gap
from paritycheck.measure.ledger.counts import Ledger, row_entries
from paritycheck.measure.ledger.rows import row_dispositions
from paritycheck.measure.ledger.sites import coverage, site_entries
from paritycheck.measure.ledger.steps import is_left_out, judge_off_policy, judge_steps, step_dispositions
from paritycheck.measure.log_probs import Score, observed_score
from paritycheck.measure.tally import tally_groups
from paritycheck.measure.transitions import Transition
from paritycheck.pairing.sites.groups import Matching
from paritycheck.pairing.steps import StepPair, pair_steps
from paritycheck.progress import Progress
from paritycheck.result import Coverage, Site
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import DumpRow


@dataclass(frozen=True)
class Judgement:
    matching: Matching
    rows: dict[DumpRow, Disposition]
    step_pairs: list[StepPair]
    unexplained: list[Unexplained]
    scores: list[Score]
    sites: tuple[Site, ...]
    coverage: Coverage
    ledger: Ledger
    # The off-policy steps that differ in what no update explains.
    off_policy_steps: list[StepPair]

    @property
    def judged_steps(self) -> list[StepPair]:
        return [*self.step_pairs, *self.off_policy_steps]


def judge(matching: Matching, progress: Progress) -> Judgement:
    pairing = matching.pairing
    rows = row_dispositions(matching)
    tally = tally_groups(matching.groups, progress)
    step_pairs: list[StepPair] = []
    left_out: list[StepPair] = []
    for pair in pair_steps(*pairing.steps, matching.pairs):
        (left_out if is_left_out(pair, pairing) else step_pairs).append(pair)
    judge_steps(step_pairs, tally)
    late = pair_steps(*pairing.steps, pairing.partners.off_policy) if pairing.partners.off_policy else []
    late = judge_off_policy([pair for pair in late if not is_left_out(pair, pairing)], tally)
    unexplained: list[Unexplained] = []
    scores: list[Score] = []
    for pair in step_pairs:
        both = Transition(pair.left), Transition(pair.right)
        unexplained += filter(None, [gap := unexplained_gap(pair, *both)])
        scores += filter(None, [observed_score(pair, *both, faulty=gap is not None)])
    sites, covered = tally.sites(), coverage(matching, step_pairs)
    steps = step_dispositions(matching, [*step_pairs, *late], left_out, unexplained)
    entries = (
        *row_entries(pairing, chain(rows.items(), steps)),
        *site_entries(matching, [site.site for site in sites], covered),
    )
    return Judgement(matching, rows, step_pairs, unexplained, scores, sites, covered, Ledger(entries), late)
