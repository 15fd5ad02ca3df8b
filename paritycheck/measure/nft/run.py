"""All that the rules know of an NFT run."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from paritycheck.measure.case import Case
from paritycheck.measure.nft.noising import Noising
from paritycheck.measure.nft.rounds import Rounds
from paritycheck.measure.nft.weights import version_of
from paritycheck.pairing.nft.noised import Noised
from paritycheck.result.nft import NftFigures


@dataclass(frozen=True)
class Nft:
    noised: Noised
    noising: Noising
    rounds: Rounds

    @property
    def figures(self) -> NftFigures:
        noised, roles = self.noised, Counter(self.noised.roles.values())
        return NftFigures(
            policy_rows=roles["policy"],
            old_rows=roles["old"],
            reference_rows=roles["reference"],
            has_rollout=bool(noised.samples),
            traced_rows=sum(source.is_traced for source in noised.sources.values()),
            old_versions=len({version_of(row) for row in noised.old.values()}),
            matching_versions=len({version_of(use.old) for use in self.rounds.uses if use.agreement.is_shown}),
        )


def nft_of(case: Case) -> Nft | None:
    return _measured(case.noised) if case.noised else None


@lru_cache(maxsize=1)
def _measured(noised: Noised) -> Nft:
    return Nft(noised, Noising(noised), Rounds(noised))
