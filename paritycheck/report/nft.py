"""What was judged of an NFT run, whose rows have no partners."""

from paritycheck.result.nft import NftFigures
from paritycheck.words import counted


def nft_line(nft: NftFigures | None) -> str | None:
    if nft is None:
        return None
    if not nft.has_rollout:
        return "NFT: No rollout was captured, so only the trainer's own passes and updates were judged."
    traced = f"{nft.traced_rows} of {counted(nft.policy_rows, 'trained row')} show their sample"
    if not nft.old_versions:
        return f"Noised samples: {traced}; no old policy ran beside them."
    versions = counted(nft.old_versions, "version")
    return f"NFT: {traced}; the rollout had {nft.matching_versions} of the old policy's {versions}."
