"""What a result says of `--accept` and its replay."""

from dataclasses import dataclass

# What `--accept` takes besides causes.
ROUNDING = "rounding"


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The error of the modules of one class, each on its own inputs, against a replay in high precision."""

    kind: str
    modules: int
    # Each side's root mean square, as a share of the values.
    errors: tuple[float, float]
    # The highest share of a limit that any of them reached. Above 1 is a fault.
    reach: float


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    """The smallest error in a tensor's scale that the replay would have called a fault, as a share."""

    typical: float
    worst: float
    worst_site: str
    # Where only some tokens were kept: the typical error in the norm of one of the others that would have been one.
    in_a_token: float | None = None


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """What `--accept` was given, and what its replay covered."""

    kinds: tuple[str, ...]
    # The findings that are neither accepted nor waived.
    faults: int = 0
    rows_replayed: int = 0
    # Unequal rows that were held against the replayed ones, and the share of its norm by which their output may differ.
    rows_without_values: int = 0
    envelope: float | None = None
    # The same as `sensitivity`, for a fault that only such a row has. None where the dump has no sketches.
    sensitivity_without_values: Sensitivity | None = None
    # The precision whose rounding was allowed for.
    dtype: str | None = None
    accuracy: tuple[Accuracy, ...] = ()
    sensitivity: Sensitivity | None = None
    # Modules whose tensors one side lacks. Each was judged as part of the module around it.
    within_parents: tuple[str, ...] = ()
