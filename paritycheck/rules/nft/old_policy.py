"""old-policy: the samples of an NFT run were not made with the weights of its old policy."""

from collections.abc import Iterator
from dataclasses import replace

from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import MODEL
from paritycheck.measure.modules.symptoms import ModuleWeights
from paritycheck.measure.nft.rounds import Use, model_of
from paritycheck.measure.nft.run import Nft, nft_of
from paritycheck.measure.nft.weights import version_of
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, doubt, fault, warning
from paritycheck.rules.rule import Rule
from paritycheck.rules.weights import lora_missing, lora_scale
from paritycheck.run.rows import DumpRow, time_of
from paritycheck.words import counted

_SEND = "Give the sampler the old policy's weights, after the old policy has moved and before each rollout."
# A rollout that runs beside the training is one round behind. One that is further behind has been left there.
_MOST_BEHIND = 1


def _check(case: Case) -> Iterator[Entry]:
    if (nft := nft_of(case)) is None or not nft.noised.samples:
        return
    uses = nft.rounds.uses
    entries = [entry for use in uses if use.agreement.differs and (entry := _judge(case, nft, use))]
    if entries:
        yield min(entries, key=lambda entry: ("fault", "doubt", "warning").index(entry.effect))
    if unknown := next((use for use in uses if not (use.agreement.differs or use.agreement.is_shown)), None):
        yield _unknown(case, nft, unknown)
    elif merged := next((use for use in uses if "merged" in use.agreement.modules), None):
        summary = (
            "One side has merged the old policy's adapter into its weights. NFT has no ratio for that to spoil, but in "
            "half precision the merge rounds a small update away, and the samples are then the base model's."
        )
        yield warning(_finding(merged, "merged", summary, "Keep the adapter unmerged, or merge it in fp32."), "run")
    elif not uses and nft.noised.left_out:
        yield doubt(RULE.id, "No trained sample's weights were captured. Raise the rollout's --budget")


def _finding(use: Use, kind: str, summary: str, fix: str) -> Finding:
    units = use.agreement.modules.get("merged" if kind == "merged" else "differs", [])
    sites = tuple(unit.path or MODEL for unit in units) or (MODEL,)
    where = f"{len(units)} of {counted(use.agreement.count, 'module')}, from update {_update(use)} on."
    return Finding(
        cause=RULE.id,
        site=sites[0],
        sites=sites,
        kind=kind,
        confidence="confirmed",
        summary=summary,
        fix=fix,
        evidence=(f"That holds for {where}",),
    )


def _update(use: Use) -> int:
    return use.policy.record.optimizer_steps + 1


def _judge(case: Case, nft: Nft, use: Use) -> Entry | None:
    rounds = nft.rounds

    def has_sampled(row: DumpRow) -> bool:
        return not rounds.agreements.of(row, use.sampled).differs

    has_old = use.old is not use.policy
    if set(nft.noised.roles.values()) == {"policy"} and _is_own_other_model(use):
        summary = (
            "The trainer samples with another adapter or model of its own, which its loss never runs. That is healthy "
            "for supervised fine-tuning on a fixed model's best samples; NFT's loss needs that model's output."
        )
        return warning(_finding(use, "no old pass", summary, "For NFT, run the old pass with that model."), "run")
    olds, policies = rounds.earlier(use, old=has_old), rounds.earlier(use, old=False)
    if any(map(has_sampled, olds)):
        return _behind(nft, use)
    if has_old and any(map(has_sampled, policies)):
        if _may_be_reference(nft, use):
            summary = (
                "The rollout has the trained weights, and the trainer's only other pass never changes. It is a KL "
                "reference, with the policy as its own old policy; or it is an old policy that is never updated."
            )
            return warning(_finding(use, "frozen", summary, f"If it is the old policy, update it. {_SEND}"), "run")
        summary = "The rollout sampled with the trained policy's weights, and not with the old policy's."
        return fault(_finding(use, "trained", summary, _SEND), scope="run")
    if any(
        not rounds.agreements.of(use.old, row).differs for row in rounds.sampled if time_of(row) < time_of(use.sampled)
    ):
        summary = "The rollout's weights have moved on, and the trainer's old policy has those of an earlier rollout."
        fix = "Run the old pass with the weights that the sampler was given: update, swap in or select them before it."
        return fault(_finding(use, "left behind", summary, fix), scope="run")
    whose = "the old policy's" if has_old else "those of any pass of the trainer"
    finding = _finding(use, "other", f"The rollout's weights are not {whose}.", _SEND)
    symptom = ModuleWeights(use.agreement.view, use.agreement.modules["differs"][0])
    if detail := lora_missing.explain(case, symptom) or lora_scale.explain(case, symptom):
        finding = replace(finding, summary=f"{finding.summary} {detail.summary}", fix=detail.fix)
    return fault(finding, scope="run")


def _behind(nft: Nft, use: Use) -> Entry | None:
    """The samples are of an earlier version of the old policy."""
    rounds, policy = nft.rounds, use.policy
    one_host = policy.event.folder.process.host == use.sampled.event.folder.process.host
    if one_host and rounds.updates_before(policy, use.sampled) == rounds.updates_before(policy, policy):
        summary = "The rollout's weights are stale: they are those that the old policy had before it last moved."
        return fault(_finding(use, "stale", summary, _SEND), scope="run")
    # The rollouts that have ended since this sample's, each after an update of its own.
    newer = {rounds.updates_before(policy, row) for row in rounds.sampled if time_of(row) < time_of(policy)}
    behind = sum(count > rounds.updates_before(policy, use.sampled) for count in newer)
    if use.old is policy and not behind and one_host:
        # The policy is its own old policy, and takes several updates on one rollout.
        return None
    if behind > _MOST_BEHIND and all(time_of(other.sampled) <= time_of(use.sampled) for other in rounds.uses):
        summary = f"The trainer still trains on the samples of one rollout, and never on the {behind} that followed it."
        return fault(
            _finding(use, "old samples", summary, "Replace the stored samples after each rollout."), scope="run"
        )
    if not one_host:
        if use.old is policy and len({version_of(other.sampled) for other in rounds.uses}) > 1:
            return None
        return doubt(
            RULE.id,
            "Samples were made with earlier weights of the old policy, and nothing shows whether it had moved by then "
            "on the other host. Check the weight sync, or capture the engine and the trainer on one host",
        )
    summary = (
        "The old policy has moved since the samples that it is run on were made. That is so by design if the rollout "
        "runs beside the training, or samples are kept for later; otherwise the old policy is updated too early."
    )
    return warning(
        _finding(use, "off-policy", summary, "Move the old policy once a round, after its last update."), "run"
    )


def _is_own_other_model(use: Use) -> bool:
    ours, theirs = ((row.record.instance, row.record.adapters) for row in (use.policy, use.sampled))
    return use.policy.event.folder is use.sampled.event.folder and ours != theirs


def _may_be_reference(nft: Nft, use: Use) -> bool:
    rows = nft.rounds.trained[model_of(use.policy)]
    versions = {version_of(nft.noised.old[row]) for row in rows if row in nft.noised.old}
    return len(versions) == 1 and "reference" not in nft.noised.roles.values()


def _unknown(case: Case, nft: Nft, use: Use) -> Entry:
    """A rollout whose weights cannot be compared must at least change them when the old policy does."""
    olds: dict[tuple, tuple] = {}
    for one in nft.rounds.uses:
        has_moved = olds.setdefault(version_of(one.sampled), version_of(one.old)) != version_of(one.old)
        if has_moved and (entry := _behind(nft, one)) and entry.effect == "fault":
            return entry
    first = next((unit.path for unit in use.agreement.modules.get("unknown", ())), MODEL)
    return doubt(
        RULE.id,
        f"The rollout's weights could not be compared with the old policy's, first at {first}: one side may have "
        f"merged the adapter, or has them under other names. To settle a merge, capture the values: {case.capture}",
    )


RULE = Rule(
    id="old-policy",
    title="The rollout's weights are not those of NFT's old policy.",
    evidence="The old policy is the pass without grad on the trained latents: another adapter, another model, or an "
    "average that is swapped into the weights. Its parameters are compared by digest with those that made each traced "
    "sample. The finding says whether the rollout had the trained weights, stale ones, or others. A trainer with no "
    "such pass is its own old policy.",
    healthy="A cast of the weights passes. A merged adapter gets a warning, and so do samples that were made before "
    "the old policy last moved, as in a rollout that runs beside the training.",
    fix="After each round, move the old policy first, and then give its weights to the sampler.",
    checks=(_check,),
    rank=30,
)
