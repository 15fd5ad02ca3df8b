"""What a result says of waivers, metrics and a standard."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Bound:
    """The difference that is let pass at the sites which match a pattern."""

    site: str
    dtypes: tuple[str, str] | None = None
    max_ulps: int | None = None
    max_rel: float | None = None


@dataclass(frozen=True, kw_only=True)
class WaiverUse(Bound):
    reason: str
    # The sites that it let pass; none for an unused waiver.
    covered: tuple[str, ...] = ()
    # Why it does not hold at other sites that it names.
    exceeded: tuple[str, ...] = ()


# A metric's (step, value).
Point = tuple[int | float | None, int | float]


@dataclass(frozen=True, kw_only=True)
class Series:
    name: str
    observed: tuple[Point, ...]
    # None where no standard was checked for this metric.
    recorded: tuple[Point, ...] | None = None
    rtol: float | None = None
    atol: float | None = None
    failures: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Departure:
    """Where a run first left its standard."""

    side: str
    step: str
    # None where the standard cannot tell.
    site: str | None


@dataclass(frozen=True, kw_only=True)
class StandardCheck:
    path: str
    # What was judged: some of "portable", "digests" and "metrics".
    parts: tuple[str, ...] = ()
    # Only the portable part was asked for.
    portable: bool = False
    # This run's hardware and library class.
    machine_class: str | None = None
    failures: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    departure: Departure | None = None
    # How the run's provenance differs from the recording's.
    changes: tuple[str, ...] = ()
    record_command: str | None = None
