"""What the capture as a whole lacks, and why nothing could be judged."""

from collections.abc import Iterator

from paritycheck.dump.ending import outcome
from paritycheck.dump.engines import engine_of, silent_engines
from paritycheck.dump.hook_points import lookalike_advice, silent_steps
from paritycheck.dump.schema import Ending
from paritycheck.measure.ledger.counts import capture_entry
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.pairing.sites.groups import Matching
from paritycheck.pairing.stage import Pairing
from paritycheck.result import LedgerEntry
from paritycheck.rules.coverage.engines import stepless_requests, unread_weights
from paritycheck.run.dispositions import Disposition
from paritycheck.run.ranks import Sharded, missing_ranks
from paritycheck.run.rows import rows_of


def gaps(pairing: Pairing) -> list[LedgerEntry]:
    """The parts of the run that the dumps lack."""
    dumps = [sides.dump for sides in pairing.split]
    found = [gap for dump in dumps for gap in (*dump.gaps, *missing_ranks(dump), *silent_engines(dump))]
    return [capture_entry("incomplete", "doubt", gap) for gap in found]


def trainer_endings(pairing: Pairing) -> list[Ending]:
    """A rollout that ended early can only leave rows without a partner. Engines are often ended with SIGKILL."""
    names = {event.folder.path.name for event in pairing.events[0]}
    return [
        ending
        for sides in pairing.split
        if any(folder.path.name in names for folder in sides.dump.folders)
        for ending in sides.dump.endings
        if ending.code is None or not names.isdisjoint(ending.folders)
    ]


def other_entries(matching: Matching) -> Iterator[LedgerEntry]:
    pairing = matching.pairing
    if not matching.pairs:
        yield capture_entry("nothing-judged", "doubt", _why_nothing_was_judged(pairing))
    for ending in trainer_endings(pairing) if pairing.training else ():
        if outcome(ending) in ("failed", "vanished"):
            how = (
                "was killed with `paritycheck dump` itself"
                if ending.code is None
                else f"ended with exit code {ending.code}"
            )
            yield capture_entry(
                "cut-short",
                "doubt",
                f"The trainer's command {how}, so the rest of its run is missing. Capture a run that finishes, or end "
                "it with Ctrl-C or SIGTERM",
            )
    yield from (capture_entry("silent-tap", "doubt", doubt) for doubt in _silent_taps(pairing))
    yield from (capture_entry("unseen", "doubt", doubt) for doubt in _unseen_in_engines(matching))
    events = [row.event for pair in matching.pairs for row in (pair.left, pair.right)]
    events += [event for own in pairing.events for event in own]
    if sites := [site for event in events if isinstance(event, Assembled | Sharded) for site in event.disagreeing]:
        yield capture_entry(
            "ranks-disagree", "fault", f"Ranks that should hold the same tensor disagree, first at {sites[0]}"
        )


def _unseen_in_engines(matching: Matching) -> Iterator[str]:
    pairing = matching.pairing
    folders = dict.fromkeys(event.folder for events in pairing.events for event in events)
    scores = pairing.training and any(event.record.kind == "step" for event in pairing.events[0])
    trained = {(pair.recorded[1].event.folder, pair.right.record.seq) for pair in matching.pairs if scores}
    yield from stepless_requests(folders, trained)
    yield from unread_weights(folders)


def _silent_taps(pairing: Pairing) -> Iterator[str]:
    """One command may name a tap for each side, so a tap is missed only by a side that has no step."""
    fired = {event.layout.model for events in pairing.events for event in events if event.record.kind == "step"}
    for side, events in zip(pairing.sides, pairing.events, strict=True):
        folders = list(dict.fromkeys(event.folder for event in events))
        if side == "train":
            yield from silent_steps(folders)
        # An engine has its own step, and is often given the trainer's flags too.
        if all(event.record.kind != "step" and not engine_of(event.layout) for event in events):
            asked = {tap: folder for folder in folders for tap in folder.process.taps}
            for tap, folder in asked.items():
                if tap.replace(":", ".") not in fired:
                    yield (
                        f"--tap {tap} recorded nothing, so the {side} side's step was not seen. "
                        f"{lookalike_advice(folder)}"
                    )


def _why_nothing_was_judged(pairing: Pairing) -> str:
    partners = pairing.partners
    reasons = set(partners.set_aside.values())
    if not pairing.training:
        return "No row of one run has a partner in the other. They are unrelated, or start from other seeds"
    unshown = {row.key for sides in pairing.split for row in rows_of(sides.samplers.unshown)}
    if any(row.key in unshown for row, _ in partners.unpaired):
        return (
            "The trainer's process has a pass without grad on the latents that it trains, and nothing shows that this "
            "pass made them: it may only recompute old log-probs. If it is the sampler, give its step function to "
            "--tap, "
            'or put it inside `with paritycheck.label("rollout")`. If not, give the rollout\'s dump as a second path'
        )
    if Disposition.OFF_POLICY in reasons or partners.in_doubt:
        return "No paired train row is known to be on-policy: an optimizer step lies between each and its rollout"
    if any(match.candidates for _, match in partners.unpaired):
        return (
            "No row paired: the train rows have the rollout's latents, but the prompt's embeddings of none of its "
            "rows. Give the trainer those that the rollout used"
        )
    if partners.unpaired:
        return (
            f"There is nothing to pair: none of the {len(partners.unpaired)} train rows has a rollout row's latent. "
            "The dumps may be unrelated, or the latents changed on their way. If the trainer adds fresh noise to them, "
            "as DiffusionNFT does, no row can have a partner: compare two runs of the trainer"
        )
    if reasons & {Disposition.LEFT_OUT, Disposition.BUDGET_IN_DOUBT}:
        return "A row filter or the byte budget left out every train row's partner. Raise them, equally on both sides"
    if Disposition.STRAY in reasons:
        return (
            "The trainer made no call with grad on a rollout's row. Capture it further, with a larger --budget if "
            "need be"
        )
    return "No train row is the policy's: no model was called with grad, or held by an optimizer, with its adapter on"
