"""Ranks that hold the same weights must get the same gradients, and take the same update."""

from collections.abc import Iterator
from dataclasses import replace

from paritycheck.dump.loss import Trained
from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import BEFORE_THE_DIT, Entry, fault, note
from paritycheck.rules.update.jobs import GRADIENT_SITE, UPDATE_SITE
from paritycheck.run.jobs import Job, JobUpdate
from paritycheck.run.ranks import Sharded
from paritycheck.words import counted, listed

# Two ranks, and their copies of one weight.
_Copies = tuple[int, int, Trained, Trained]
_USE_THE_WRAPPER = (
    "Call the model through its DistributedDataParallel wrapper, not through `.module` or a reference from before it "
    "was wrapped, and run the last backward pass of an update outside no_sync()."
)
_SUM_OVER_THE_SEQUENCE = (
    "These ranks split one sequence, so each has the gradient of its own tokens alone. Sum the gradients over the "
    "sequence-parallel group too, and not only over the data-parallel one."
)


def check_replicas(case: Case, job: Job) -> Iterator[Entry]:
    models = _base_models(job)
    copies = [list(_copies(update, models)) for update in job.updates]
    for index, (update, own) in enumerate(zip(job.updates, copies, strict=True)):
        # Some optimizers share the gradients within their step, and then the weights still agree.
        shared = all(a.after == b.after for _, _, a, b in own) and any(a.before != a.after for _, _, a, _ in own)
        gradients = [] if shared else [each for each in own if _gradients_differ(each[2], each[3])]
        weights = [each for each in own if each[2].after != each[3].after]
        if not (gradients or weights):
            continue
        apart = [later for later in copies[index + 1 :] if later and any(a.before != b.before for _, _, a, b in later)]
        if weights and len(apart) < sum(map(bool, copies[index + 1 :])):
            yield note("update", "Ranks take updates of their own and agree again later, as in local SGD.", "loss")
        else:
            entry = fault(_finding(case, update, gradients, weights), f"Replicas disagree at update {update.number}")
            # From here on the ranks have other weights, so what differs later is no cause of its own.
            yield replace(entry, position=BEFORE_THE_DIT, explains_rest=_all_differ_later(case, update))
        return


def _all_differ_later(case: Case, update: JobUpdate) -> bool:
    """Whether some tensors are unequal, and none before this update."""
    judgement = case.judgement
    events = [pair.left.event for group in judgement.matching.groups if not group.equal.all() for pair in group.pairs]
    events += [pair.left.event for pair in judgement.judged_steps if pair.unequal]
    ends = [event.record.time for folder, seq in update.places.values() for event in folder.events[seq - 1 : seq]]
    return bool(events and ends) and min(event.record.time for event in events) > max(ends)


def _share_a_sequence(case: Case, *ranks: int) -> bool:
    calls = (event for own in case.judgement.matching.pairing.events for event in own if event.record.grad)
    groups = ({line[0].folder.process.rank for line in call.grid} for call in calls if isinstance(call, Sharded))
    return any(group.issuperset(ranks) for group in groups)


def _gradients_differ(ours: Trained, theirs: Trained) -> bool:
    return ours.gradient != theirs.gradient and (ours.norm != 0 or theirs.norm != 0)


def _base_models(job: Job) -> dict[int, frozenset[tuple[str, str, str]]]:
    """The weights of each rank's first call, adapters aside. Ranks that split a model by hand differ in these."""
    found: dict[int, frozenset[tuple[str, str, str]]] = {}
    for folder in job.files:
        first = next((e.record for e in folder.events if e.record.grad and e.record.weights), None)
        if first is not None and folder.process.world_size > 1 and folder.process.rank not in found:
            weights = (w for w in folder.weights(first.weights) if not (w.buffer or w.name.startswith("lora_")))
            found[folder.process.rank] = frozenset((w.module, w.name, w.digest) for w in weights)
    return found


def _copies(update: JobUpdate, models: dict[int, frozenset[tuple[str, str, str]]]) -> Iterator[_Copies]:
    kinds = {model: number for number, model in enumerate(dict.fromkeys(models.values()))}
    first: dict[tuple[int, str, str, int], tuple[int, Trained]] = {}
    for rank in sorted(update.ranks.keys() & models.keys()):
        kind = kinds[models[rank]]
        for part in update.ranks[rank].values():
            leader, theirs = first.setdefault((kind, part.name, part.shard, part.size), (rank, part))
            if leader != rank:
                yield leader, rank, theirs, part


def _finding(case: Case, update: JobUpdate, gradients: list[_Copies], weights: list[_Copies]) -> Finding:
    leader, rank, ours, theirs = (gradients or weights)[0]
    names = list(dict.fromkeys(part.name for _, _, part, _ in gradients or weights))
    where = f"{counted(len(names), 'weight')} at update {update.number}: {listed(names)}."
    if gradients:
        norms = " and ".join("not finite" if part.norm is None else f"{part.norm:.4g}" for part in (ours, theirs))
        return Finding(
            cause="gradient",
            site=GRADIENT_SITE,
            confidence="confirmed",
            summary=f"Ranks {leader} and {rank} hold the same weights and do not share their gradients, in {where}",
            fix=_SUM_OVER_THE_SEQUENCE if _share_a_sequence(case, leader, rank) else _USE_THE_WRAPPER,
            evidence=(f"The norms of the first are {norms}.",),
        )
    began_equal = ours.before == theirs.before
    return Finding(
        cause="update",
        site=UPDATE_SITE,
        confidence="confirmed",
        summary=f"Ranks {leader} and {rank} have equal gradients and "
        f"{'take different updates' if began_equal else 'different weights'}, in {where}",
        fix="Give every rank the same learning rate and optimizer state."
        if began_equal
        else "Start every rank from the same weights: seed the adapter alike, or broadcast it.",
    )
