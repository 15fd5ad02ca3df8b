"""Put the replay's readings into words: faults, doubts, and each side's accuracy."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from paritycheck.dump import sites
from paritycheck.measure.case import Case
from paritycheck.measure.modules.roots import MODEL
from paritycheck.replay.doubts import EVERY_VALUE, Doubt
from paritycheck.replay.readings import Excess, Reading
from paritycheck.result import Finding
from paritycheck.result.acceptance import Accuracy, Sensitivity
from paritycheck.rules.weights.quantized import QUANTIZED_FIX
from paritycheck.words import percent

# A point that could hide a fault of this share of its values has shown nothing.
BLIND = 0.25


def faults(case: Case, readings: Sequence[Reading]) -> Iterator[Finding]:
    """In the order of execution, and the clearest row of each point alone."""
    worst: dict[str, Reading] = {}
    for reading in (reading for reading in readings if not reading.knock_on):
        best = worst.setdefault(reading.site, reading)
        if reading.sizes.excess and (not best.sizes.excess or reading.sizes.reach > best.sizes.reach):
            worst[reading.site] = reading
    for reading in worst.values():
        if reading.sizes.excess is not None:
            yield _fault(case, reading, reading.sizes.excess)


def _fault(case: Case, reading: Reading, excess: Excess) -> Finding:
    side, other = case.who[excess.side], case.who[1 - excess.side]
    site = reading.owner or (sites.OUTPUT if sites.is_output(reading.site) else MODEL)
    if reading.skipped is not None:
        return Finding(
            cause="skipped",
            site=reading.skipped,
            confidence="confirmed",
            summary=f"The {side} left this module out: its input came through unchanged, at {reading.site}.",
            fix=f"Run it in the {side} too. Look for a cache or a rule that skips layers.",
        )
    given = sites.argument_name(reading.site) != reading.site
    what = f"What the {side}'s module computes for {reading.site}" if given else f"The {side}'s output"
    what += "" if given or reading.site == site else f" {reading.site}"
    summary = f"{what} {_size(excess, other)}."
    errors = case.both(*(f"{error:.2%}" if error > 1e-4 else f"{error:.1e}" for error in reading.sizes.errors))
    evidence = [f"Error against a replay in high precision, each side on its own inputs: {errors}."] * any(
        reading.sizes.errors
    )
    if reading.step is not None:
        evidence.append(
            f"This is one row's, at step {reading.step}, and not the replayed rows'. It kept only a sketch of each "
            "module's output, so the fault may lie just before this module."
        )
    if unseen := _outermost(reading.unseen):
        listed = ", ".join(unseen[:4]) + ", ..." * (len(unseen) > 4)
        evidence.append(f"That covers modules whose tensors one side lacks: {listed}.")
    if reading.rounded_scalar is not None:
        argument, left, right = reading.rounded_scalar
        return Finding(
            cause="compute-dtype",
            site=site,
            confidence="likely",
            summary=f"{summary} It amplifies the rounding of {argument}: {case.both(f'{left:.8g}', f'{right:.8g}')}.",
            fix=f"Keep that value in fp32 in the {side} until it is embedded, or round it alike on both.",
            evidence=tuple(evidence),
        )
    where = reading.owner or "the DiT's forward"
    return Finding(
        cause="unknown",
        title=_title(reading, excess, "result" if given else "output"),
        site=site,
        confidence="likely",
        summary=f"{summary} Rounding cannot do that.",
        fix=f"Compare the two implementations of {where}, and any hooks on it.",
        evidence=tuple(evidence),
    )


def _title(reading: Reading, excess: Excess, what: str) -> str:
    if excess.test in ("finite", "integer"):
        how = "not finite on one side" if excess.test == "finite" else "of other whole numbers"
    elif excess.index is not None:
        how = f"{_share(excess.size)} off in one {'token' if excess.test == 'norm' else excess.test}"
    elif excess.gain is None:
        how = f"{_share(excess.size)} off"
    else:
        how = f"{_share(abs(excess.gain))} too {'large' if excess.gain > 0 else 'small'}"
    where = "from equal inputs and weights" if reading.step is None else f"in one row of step {reading.step}"
    return f"{what} {how}, {where},"


def _size(excess: Excess, other: str) -> str:
    if excess.test == "finite":
        return "has a NaN, an infinity or a mask's value where the other side has not"
    if excess.test == "integer":
        return "holds other whole numbers"
    times = f"{excess.ratio:.2g}" if excess.ratio < 100 else f"{excess.ratio:,.0f}"
    against = f"{times} times the {other}'s own error"
    if excess.test == "norm":
        return f"has a norm that is off by {_share(excess.size)} in token {excess.index}; {against}"
    if excess.index is not None:
        return f"is off by {_share(excess.size)} in {excess.test} {excess.index}; {against}"
    if excess.gain is None:
        return f"is off by {_share(excess.size)}; {against}"
    scale = f"is {_share(abs(excess.gain))} too {'large' if excess.gain > 0 else 'small'}"
    return f"{scale}; {against}" if excess.test == "size" else f"{scale}, evenly across its elements; {against}"


def _share(share: float) -> str:
    return percent(share) if 1e-5 <= share < 10 else f"{share:.1e} of its size"


def _outermost(paths: Sequence[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if not any(path.startswith(f"{other}.") for other in paths)]


def doubts(readings: Sequence[Reading]) -> Iterator[Doubt]:
    if strange := [reading for reading in readings if reading.sizes.unlike_the_model]:
        yield Doubt(
            f"Neither side computes at {strange[0].site} what the rebuilt model does, so their difference there could "
            "not be judged. Give --model MODULE:CLASS, naming a function that returns the model as the trainer has it",
            compare={"--model": "MODULE:CLASS"},
        )
    for reading in (reading for reading in readings if not reading.sizes.excess):
        if _spans_blocks(reading.unseen):
            yield Doubt(
                f"Several blocks ran before {reading.site} with no tensor on both sides, and across blocks a fault "
                "looks like rounding. Capture again without --sites, and with TORCH_COMPILE_DISABLE=1",
                {"--sites": []},
                uncompiled=True,
            )
            return
        if reading.sizes.smallest > BLIND and reading.sizes.reach:
            cause = f"Rounding alone moves {reading.site} so far that a fault could hide"
            yield Doubt(f"{cause}. Waive it, or use fp32 there")
            return


def knock_ons(readings: Sequence[Reading]) -> Iterator[Doubt]:
    """Doubts that arise only if the fault before them is let pass, and no row is free of it."""
    sound = {reading.site for reading in readings if not (reading.knock_on or reading.sizes.excess)}
    for reading in [reading for reading in readings if reading.knock_on and reading.site not in sound][:1]:
        yield Doubt(
            f"{reading.site} differs by more than rounding, and the kept tokens cannot show whether an earlier "
            "difference is all that causes it",
            EVERY_VALUE,
        )


def quantized(case: Case, readings: Sequence[Reading]) -> Iterator[Finding]:
    """One finding for all the layers that share a scheme."""
    schemes: dict[str, dict[str, float]] = defaultdict(dict)
    for reading in readings:
        if reading.quantized:
            schemes[reading.quantized.scheme].setdefault(reading.owner, reading.quantized.size)
    for scheme, sizes in schemes.items():
        layers = "this layer" if len(sizes) == 1 else f"{len(sizes)} linear layers"
        yield Finding(
            cause="quantized",
            site=next(iter(sizes)),
            sites=tuple(sizes),
            confidence="likely",
            summary=f"The {case.who[1]} computes {layers} with {scheme}: quantizing the replay in that way gives its "
            f"error. That is typically {_share(median(sizes.values()))} of a layer's output, and at most "
            f"{_share(max(sizes.values()))}.",
            fix=QUANTIZED_FIX,
        )


def _spans_blocks(unseen: Sequence[str]) -> bool:
    """Whether two members of one list are among them, each with modules two deep."""
    members: dict[str, set[str]] = defaultdict(set)
    for path in unseen:
        if (found := re.match(r"(.*?)\.(\d+)\.[^.]+\.", path)) and f"{found[1]}.{found[2]}" in unseen:
            members[found[1]].add(found[2])
    return any(len(numbers) > 1 for numbers in members.values())


def accuracy(readings: Sequence[Reading]) -> tuple[Accuracy, ...]:
    """The kinds of module in which the sides differ most come first."""
    kinds: dict[str, list[Reading]] = defaultdict(list)
    for reading in readings:
        if any(reading.sizes.errors):
            kinds[reading.kind or MODEL].append(reading)
    found = [
        Accuracy(
            kind=kind,
            modules=len({reading.owner for reading in own}),
            errors=(
                _rms([reading.sizes.errors[0] for reading in own]),
                _rms([reading.sizes.errors[1] for reading in own]),
            ),
            reach=max(reading.sizes.reach for reading in own),
        )
        for kind, own in kinds.items()
    ]
    return tuple(sorted(found, key=lambda one: -abs(one.errors[0] - one.errors[1])))


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def sensitivity(readings: Sequence[Reading]) -> Sensitivity | None:
    """A fault in a module shows in every row, so each point counts with its best row."""
    smallest: dict[str, float] = {}
    for reading in readings:
        if reading.sizes.reach and not reading.sizes.excess and 0 < reading.sizes.smallest < math.inf:
            smallest[reading.site] = min(smallest.get(reading.site, math.inf), reading.sizes.smallest)
    if not smallest:
        return None
    site = max(smallest, key=smallest.__getitem__)
    by_norms = [reading.sizes.smallest_in_a_token for reading in readings if reading.sizes.smallest_in_a_token]
    in_a_token = median(by_norms) if by_norms else None
    return Sensitivity(typical=median(smallest.values()), worst=smallest[site], worst_site=site, in_a_token=in_a_token)


def within_parents(readings: Sequence[Reading]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path for reading in readings for path in reading.unseen))
