"""nft-noise: an NFT trainer adds the same noise again and again."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.measure.nft.run import nft_of
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.rules.rule import Rule


def _check(case: Case) -> Iterator[Entry]:
    if (nft := nft_of(case)) is None:
        return
    repeated = [(one, first) for one, first in nft.noising.repeated() if one.row.cond() != first.row.cond()]
    later = [
        (one, first)
        for one, first in nft.noising.repeated()
        if one.row.record.optimizer_steps != first.row.record.optimizer_steps
        # A sample may keep its noise through several epochs.
        and one.sample.last.record.weights != first.sample.last.record.weights
        and one.is_traced
        and first.is_traced
    ]
    if not (found := later or repeated):
        return
    rows = f"{len(found)} of the {nft.noising.noisy_rows} trained latents that were examined have the noise of"
    finding = Finding(
        cause=RULE.id,
        site=found[0][0].row.event.layout.slots[0].site,
        confidence="confirmed",
        summary=f"{rows} an earlier round's."
        if later
        else f"{rows} another prompt's. The trainer may share it on purpose, or seed its ranks or batches alike.",
        fix="Draw the training noise from a generator whose seed differs by round, batch and data-parallel rank.",
    )
    yield fault(finding, scope="run") if later else warning(finding, "run")


RULE = Rule(
    id="nft-noise",
    title="An NFT trainer adds the same noise to the samples of different rounds.",
    evidence="The noise of a trained latent is what is left of it without its sample. Up to 2,048 rows are compared.",
    healthy="The samples of one prompt may share their noise, and so may the timesteps and epochs of one sample. "
    "Noise that different prompts share within a round gets a warning.",
    fix="Seed the training noise by round, batch and data-parallel rank, or do not seed it again at all.",
    checks=(_check,),
    rank=50,
)
