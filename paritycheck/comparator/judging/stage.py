"""Judge the rows and steps, and draw up the ledger."""

from dataclasses import dataclass
from itertools import chain

from paritycheck.comparator.judging.capture import gaps, other_entries
from paritycheck.comparator.judging.ledger import Ledger, row_entries
from paritycheck.comparator.judging.log_probs import Unexplained, unexplained_gap
from paritycheck.comparator.judging.rows import row_dispositions
from paritycheck.comparator.judging.sites import coverage, site_entries
from paritycheck.comparator.judging.steps import is_left_out, judge_steps, step_dispositions
from paritycheck.comparator.judging.tally import tally_groups
from paritycheck.comparator.matching.groups import Matching
from paritycheck.comparator.pairing.dispositions import Disposition
from paritycheck.comparator.pairing.rows import DumpRow
from paritycheck.comparator.pairing.steps import StepPair, pair_steps
from paritycheck.progress import Progress
from paritycheck.result import Coverage, Site


@dataclass(frozen=True)
class Judgement:
    matching: Matching
    rows: dict[DumpRow, Disposition]
    step_pairs: list[StepPair]
    unexplained: list[Unexplained]
    sites: tuple[Site, ...]
    coverage: Coverage
    ledger: Ledger


def judge(matching: Matching, progress: Progress) -> Judgement:
    pairing = matching.pairing
    lacking = gaps(pairing)
    rows = row_dispositions(matching, incomplete=bool(lacking))
    tally = tally_groups(matching.groups, progress)
    step_pairs: list[StepPair] = []
    left_out: list[StepPair] = []
    for pair in pair_steps(*pairing.steps, matching.pairs):
        (left_out if is_left_out(pair, pairing) else step_pairs).append(pair)
    judge_steps(step_pairs, tally)
    unexplained = [gap for pair in step_pairs if (gap := unexplained_gap(pair))]
    sites, covered = tally.sites(), coverage(matching, step_pairs)
    entries = (
        *lacking,
        *other_entries(matching),
        *row_entries(pairing, chain(rows.items(), step_dispositions(matching, step_pairs, left_out, unexplained))),
        *site_entries(matching, [site.site for site in sites], covered),
    )
    return Judgement(matching, rows, step_pairs, unexplained, sites, covered, Ledger(entries))
