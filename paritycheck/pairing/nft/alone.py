"""Recognise an NFT trainer without its rollout. REINFORCE, DPO and SFT have no ratio either, and must not pass."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from paritycheck.pairing.nft.noised import Noised, with_roles
from paritycheck.pairing.roles import passes_of
from paritycheck.run.neighbours import direction_of
from paritycheck.run.objective import objective_of
from paritycheck.run.rows import DumpRow
from paritycheck.run.timesteps import level_of

# The noisiest two latents of a trajectory are more alike than this. Two that were noised afresh are far less.
_ONE_TRAJECTORY = 0.35
_ROWS_TRIED = 256


def trainer_alone(rows: Sequence[DumpRow]) -> Noised | None:
    noised = with_roles(passes_of(rows), ())
    # A warm-up stays at one timestep. Passes at several may be a sampler that nothing showed to be one.
    strays = {row.timestep() for row in rows if noised.role(row) is None and row.record.label != "ignore"}
    if len(strays) > 1 or not _has_old_policy(noised) or _has_trajectories([one.policy for one in noised.passes]):
        return None
    return noised if objective_of({row.event.folder for row in rows}) == "regresses" else None


def _has_old_policy(noised: Noised) -> bool:
    """It is not the policy run again. Nor is it a reference: it moves, or there is a reference beside it."""

    def identity(row: DumpRow) -> tuple:
        return row.record.instance, row.record.adapters, row.record.weights

    versions: dict[tuple, set[str | None]] = defaultdict(set)
    for policy, old in noised.old.items():
        versions[old.event.folder.process.rank, policy.record.instance].add(old.record.weights)
    return (
        2 * len(noised.old) > len(noised.passes)
        and any(identity(policy) != identity(old) for policy, old in noised.old.items())
        and (any(len(own) > 1 for own in versions.values()) or "reference" in noised.roles.values())
    )


def _has_trajectories(trained: Sequence[DumpRow]) -> bool:
    """Whether the noisiest latents of a prompt go on in others, as the steps of a rollout do."""
    prompts: dict[tuple[int, ...], dict[tuple[int, ...], list[DumpRow]]] = defaultdict(lambda: defaultdict(list))
    for row in trained:
        prompts[row.cond()][row.timestep()].append(row)
    goes_on: list[bool] = []
    for by_timestep in (own for own in prompts.values() if len(own) > 1):
        noisiest, following, *_ = sorted(by_timestep.values(), key=lambda rows: -(level_of(rows[0]) or 0.0))
        others = np.array([direction_of(row.sketch) for row in following])
        goes_on += [bool((others @ direction_of(row.sketch)).max() > _ONE_TRAJECTORY) for row in noisiest[:_ROWS_TRIED]]
        if len(goes_on) >= _ROWS_TRIED:
            break
    return 4 * sum(goes_on) > len(goes_on)
