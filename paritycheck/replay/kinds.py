"""The kinds of difference that `--accept` takes, and which findings each covers."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import get_args

from paritycheck.dump import sites
from paritycheck.errors import InputError
from paritycheck.result import Cause, Finding
from paritycheck.result.acceptance import ROUNDING

# Faults of the training itself, where the other causes are differences between the two sides' forwards.
OF_TRAINING = ("log-prob", "old-log-prob", "gradient", "update")
KINDS = (ROUNDING, *(cause for cause in get_args(Cause) if cause not in (*OF_TRAINING, "unknown")))


def checked_kinds(given: Iterable[str], source: str) -> tuple[str, ...]:
    kinds = tuple(dict.fromkeys(given))
    for kind in kinds:
        if kind == "unknown":
            raise InputError(f"{source} unknown would let any fault pass. Bound the difference with a waiver instead.")
        if kind in OF_TRAINING:
            raise InputError(f"{source} {kind}: such a finding means that the training is wrong. Mend it as it says.")
        if kind not in KINDS:
            nearest = get_close_matches(kind[:100], KINDS, n=1, cutoff=0)[0]
            raise InputError(
                f"{source} {kind[:100]!r} is no kind of difference. The nearest is {nearest!r}. "
                f"The kinds: {', '.join(KINDS)}."
            )
    return kinds


def is_within(site: str) -> bool:
    """Whether the DiT's own arithmetic makes this site."""
    return not (sites.is_input(site) or sites.is_step(site))


def names(finding: Finding) -> Collection[str]:
    return finding.sites or (finding.site,)
