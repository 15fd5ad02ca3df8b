"""nft-timestep: an NFT trainer's timestep is not in the rollout's units or dtype, or does not state its noise."""

from collections.abc import Callable, Iterator

import numpy as np

from paritycheck.dump.sites import input_name
from paritycheck.measure.case import Case
from paritycheck.measure.nft.noising import Misfit
from paritycheck.measure.nft.run import Nft, nft_of
from paritycheck.numerics.dtypes import cast, short
from paritycheck.pairing.sites.plan import make_plan
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow, Pair
from paritycheck.words import counted

# Noise is mixed in at some level if the two shares add up to 1 this closely.
_MIXED = 0.15
# Two ways to compute one timestep in fp32 agree this closely.
_SAME = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cut to a whole number": np.trunc,
    "rounded to a whole number": np.rint,
    "cast through bf16": lambda values: cast(values, "bfloat16").astype(np.float64),
    "cast through fp16": lambda values: cast(values, "float16").astype(np.float64),
}


def is_other_level(misfits: list[Misfit]) -> bool:
    """Whether the latents are the samples with noise, and only of another level than their timesteps state."""
    traced = [misfit for misfit in misfits if misfit.is_traced]
    mixed = sum(abs(one.signal + one.noise - 1) < min(_MIXED, 0.75 * abs(one.noise - one.level)) for one in traced)
    # Where no sample shows, a few rows seem to hold one by chance.
    return 2 * mixed > len(traced) > len(misfits) / 5


def _check(case: Case) -> Iterator[Entry]:
    if (nft := nft_of(case)) is None or not (pairs := nft.noised.pairs):
        return
    kinds = {(pair.left.event.table, pair.right.event.table): pair for pair in pairs}.values()
    found = next(filter(None, (_form(case, nft, pair) for pair in kinds)), None)
    if finding := found or _level(nft, _site(pairs[0].left)):
        yield fault(finding, scope="run")


def _site(row: DumpRow) -> str:
    return next(iter(row.view.timesteps), row.event.layout.slots[0].site)


def _finding(site: str, kind: str, summary: str, fix: str, *evidence: str) -> Finding:
    return Finding(
        cause=RULE.id, site=site, kind=kind, confidence="confirmed", summary=summary, fix=fix, evidence=evidence
    )


def _form(case: Case, nft: Nft, pair: Pair) -> Finding | None:
    site, plan, schedules = _site(pair.left), make_plan([pair], inputs_only=True), nft.noised.schedules
    if site not in plan.sites or not pair.left.view.is_timestep(site) or schedules is None:
        return None
    index, name = plan.sites.index(site), input_name(site)
    trained = [one.policy for one in nft.noised.passes]
    ours, theirs = (np.unique([nft.noised.times.of(row) for row in rows]) for rows in (trained, case.rows[1]))
    ranges = case.both(*(f"{values.min():.6g} to {values.max():.6g}" for values in (ours, theirs)))
    scale = schedules[1].unit / schedules[0].unit
    if not np.isclose(scale, plan.units[index][0].divisor if index in plan.units else 1.0):
        summary = f"The trainer's {name} is in other units than the rollout's: {ranges}."
        return _finding(site, "units", summary, f"Pass {name} to the trainer's DiT in the units that the rollout uses.")
    rounded = _rounded(case, ours * scale, theirs)
    dtypes = [short(tensor.dtype) for tensor in plan.tensors(pair, index)]
    if dtypes[0] != dtypes[1]:
        summary = f"The {name} has another dtype: {case.both(*dtypes)}. {rounded or ''}".strip()
        return _finding(site, "dtype", summary, f"Pass {name} in one dtype on both sides, with no cast on the way.")
    return _finding(site, "rounded", rounded, f"Remove that cast of {name}.") if rounded else None


def _rounded(case: Case, ours: np.ndarray, theirs: np.ndarray) -> str | None:
    """A trainer may draw timesteps of its own, so they count as rounded only if each is a rounding of the other's."""

    def among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        above = np.searchsorted(others := np.sort(others), values)
        near = others[np.clip([above - 1, above], 0, len(others) - 1)]
        return np.isclose(values, near, rtol=_SAME, atol=0).any(0)

    if among(ours, theirs).all():
        return None
    for how, rounding in _ROUNDINGS.items():
        for side, source, result, explained in (
            (0, theirs, ours, among(ours, rounding(theirs))),
            (1, ours, theirs, among(rounding(ours), theirs)),
        ):
            changed = source[among(rounding(source), result) & ~among(source, result)]
            if explained.all() and len(changed):
                example = f"{changed[0]:.7g} becomes {rounding(changed[:1])[0]:.7g}"
                return f"The {case.who[side]}'s timestep is the {case.who[1 - side]}'s, {how}: {example}."
    return None


def _level(nft: Nft, site: str) -> Finding | None:
    if not nft.noising.is_flow and nft.noising.runs_backwards:
        summary = "The latents have least noise at the timesteps where the sampler's had most."
        return _finding(site, "level", summary, "Noise each sample for the very timestep that the DiT is given.")
    # A latent from before the sampler's end has noise of its own.
    if not is_other_level(misfits := nft.noising.misfits) or nft.noising.last_step_taken() is not None:
        return None
    worst = max((one for one in misfits if one.is_traced), key=lambda one: abs(one.noise - one.level))
    return _finding(
        site,
        "level",
        f"The latents have another share of noise than their timesteps state: {worst.noise:.2f} where the timestep "
        f"says {worst.level:.2f}.",
        "Noise each sample as (1 - t) * sample + t * noise, with the very t that the DiT is given. Check that a shift "
        "or a shuffle is applied to both.",
        f"{counted(sum(len(one.sources) for one in misfits), 'row')} of {len(nft.noising.sources)} are off.",
    )


RULE = Rule(
    id="nft-timestep",
    title="An NFT trainer's timestep does not match the rollout's, or its own noise.",
    evidence="Units and dtypes are read from the calls. A timestep is rounded if a cast of one side's values gives all "
    "of the other's. The share of noise in each latent is measured against the sample that it was made from, and must "
    "lie within six standard errors of what the timestep states.",
    healthy="The trainer may use only some of the rollout's timesteps, or draw its own. For a model that is no flow, "
    "such as DDPM's, the share of noise need only rise and fall with the sampler's.",
    fix="Compute the timestep once, use it for the noising, and pass it to the DiT as the rollout does.",
    checks=(_check,),
    rank=10,
)
