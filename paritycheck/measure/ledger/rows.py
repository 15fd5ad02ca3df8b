"""Give every row its disposition."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from paritycheck.dump.ending import outcome
from paritycheck.dump.sites import OUTPUT
from paritycheck.numerics.dtypes import widen
from paritycheck.pairing.left_out import cut_after, is_last
from paritycheck.pairing.sites.groups import Matching
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import DumpRow, Pair

# Outputs that are read for NaN whatever else is known of them, spread over the run.
_OUTPUTS_READ = 256


def row_dispositions(matching: Matching) -> dict[DumpRow, Disposition]:
    pairing, partners = matching.pairing, matching.pairing.partners
    # A partner or a branch could be in a part of the run that the dumps lack.
    incomplete = bool(pairing.run.gaps)
    found = dict.fromkeys(pairing.rows[1], Disposition.UNTRAINED) | partners.set_aside
    for group in (group for group in matching.groups if not group.plan.inputs_only):
        disposition = Disposition.JUDGED if OUTPUT in group.plan.sites else Disposition.NO_OUTPUT
        for pair in group.pairs:
            found[pair.recorded[0]], found[pair.recorded[1]] = disposition, Disposition.JUDGED
    found |= dict.fromkeys((pair.recorded[0] for pair in matching.unsettled), Disposition.ORDER_IN_DOUBT)
    found |= dict.fromkeys((pair.recorded[0] for pair in _not_finite(matching)), Disposition.NOT_FINITE)
    lone = [*(row for row, _ in partners.unpaired), *partners.unpaired_right]
    # Two dumps in which no row pairs may be of different runs.
    related = bool(matching.pairs) or pairing.run.is_window
    found |= dict.fromkeys(lone, Disposition.UNPAIRED if related and not incomplete else Disposition.PARTNER_IN_DOUBT)
    found |= dict.fromkeys((row for _, row in partners.disagreeing), Disposition.REPLICAS_DISAGREE)
    if matching.pairs and not any(pair.left.record.grad for pair in matching.pairs):
        strays = [row for row, disposition in partners.set_aside.items() if disposition is Disposition.STRAY]
        found |= dict.fromkeys(strays, Disposition.STRAY_IN_DOUBT)
    return found | dict(_missing_branches(matching, incomplete))


def _missing_branches(matching: Matching, incomplete: bool) -> Iterator[tuple[DumpRow, Disposition]]:
    endings = [ending for sides in matching.pairing.run.split for ending in sides.dump.endings]
    finished = {name for ending in endings if outcome(ending) == "finished" for name in ending.folders}
    for pair, _ in matching.pairing.partners.missing_branches:
        call = pair.left.event
        if not cut_after(call):
            # A process may have been ended between two branches.
            in_doubt = incomplete or (is_last(call) and call.folder.path.name not in finished)
            yield pair.left, Disposition.BRANCH_IN_DOUBT if in_doubt else Disposition.MISSING_BRANCH


def _not_finite(matching: Matching) -> Iterator[Pair]:
    """Pairs with NaN in equal outputs. Rows that are all NaN share their digest, so one read finds them all."""
    pairs = [
        (pair, event.digests.item(pair.left.index, event.table.columns[slot]))
        for group in matching.groups
        if OUTPUT in group.plan.sites and group.equal[group.plan.sites.index(OUTPUT)]
        for pair in group.pairs
        if (slot := (event := pair.left.event).table.index.get(OUTPUT)) is not None
    ]
    uses = Counter(digest for _, digest in pairs)
    repeated = {digest for digest, count in uses.most_common(_OUTPUTS_READ) if count > 1}
    stride = len(pairs) // _OUTPUTS_READ + 1
    has_nan: dict[int, bool] = {}
    for place, (pair, digest) in enumerate(pairs):
        if digest not in has_nan and (digest in repeated or place % stride == 0):
            values = pair.left.values(OUTPUT)
            has_nan[digest] = bool(np.isnan(pair.left.sketch if values is None else widen(values)).any())
        if has_nan.get(digest):
            yield pair
