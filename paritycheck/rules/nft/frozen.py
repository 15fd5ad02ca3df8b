"""frozen-old-policy: the old policy of an NFT run does not follow the policy."""

from collections.abc import Iterator, Sequence

from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import MODEL
from paritycheck.measure.nft.rounds import Model
from paritycheck.measure.nft.run import Nft, nft_of
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow
from paritycheck.words import counted

# An old policy that is the same in this many rounds is taken to be left out, and not just updated seldom.
_ROUNDS = 3


def _check(case: Case) -> Iterator[Entry]:
    if (nft := nft_of(case)) is None or any(use.agreement.differs for use in nft.rounds.uses):
        return
    entries = [entry for model in nft.rounds.trained if (entry := _judge(nft, model))]
    # One window may hold a single round.
    entries = [entry for entry in entries if entry.effect == "fault" or not case.run.is_window]
    yield from sorted(entries, key=lambda entry: entry.effect != "fault")[:1]


def _digests(rows: Sequence[DumpRow]) -> dict[tuple[str, str], set[str]]:
    found: dict[tuple[str, str], set[str]] = {}
    for folder, weights in dict.fromkeys((row.event.folder, row.record.weights) for row in rows):
        for weight in folder.weights(weights):
            found.setdefault((weight.module, weight.name), set()).add(weight.digest)
    return found


def _judge(nft: Nft, model: Model) -> Entry | None:
    old = nft.noised.old
    starts = [row for row in nft.rounds.starts(model) if row in old]
    # With no rollout to show the rounds, all of these updates may belong to one.
    rows = starts if len(starts) > 1 or nft.rounds.knows_rounds else [r for r in nft.rounds.trained[model] if r in old]
    trained, followed = _digests(rows), _digests([old[row] for row in rows])
    moving = [place for place, digests in trained.items() if len(digests) > 1 and place in followed]
    stuck = [place for place in moving if len(followed[place]) == 1]
    is_whole = len(stuck) == len(moving)
    if not stuck or not (is_whole or len(starts) >= _ROUNDS):
        return None
    span = counted(len(starts), "round") if len(starts) > 1 else "all that was captured"
    which = "" if is_whole else f" in {len(stuck)} of its {counted(len(moving), 'trained weight')}"
    summary = f"The old policy does not change{which} through {span}, while the policy does."
    is_dpo = is_whole and nft.noising.is_paired
    if is_dpo:
        summary += " That is healthy for DPO's reference, and samples do share their noise in pairs here."
    elif len(starts) < _ROUNDS:
        summary += " It may be updated less often than that, or never."
    sites = tuple(dict.fromkeys(module or MODEL for module, _ in stuck))
    finding = Finding(
        cause=RULE.id,
        site=sites[0],
        sites=sites,
        confidence="confirmed",
        summary=summary,
        fix="After each round, move every weight of the old policy towards the policy's, in place and in fp32.",
        evidence=(f"If it is updated every few rounds, capture more of them, or give --accept {RULE.id}.",),
    )
    return fault(finding, scope="run") if len(starts) >= _ROUNDS and not is_dpo else warning(finding, "run")


RULE = Rule(
    id="frozen-old-policy",
    title="The old policy of an NFT run does not follow the policy.",
    evidence="A weight that training changes has one digest in the old policy through all of three rounds or more. The "
    "samples then never improve, however long the run goes on.",
    healthy="An old policy may be updated only every few rounds. With two rounds captured, or with no rollout to show "
    "where the rounds begin, one that does not change gets a warning. So does DPO's reference.",
    fix="After each round, move every weight of the old policy towards the policy's, in place and in fp32.",
    checks=(_check,),
    rank=40,
)
