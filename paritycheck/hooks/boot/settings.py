"""What to capture. It reaches every process as JSON in one environment variable."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

from paritycheck.errors import InputError

DEFAULT_BUDGET = 8 << 30
# At real size, the weights would fill the usual one.
SAMPLE_BUDGET = 64 << 30
_MOST = 1_000_000
# Those of `model.view`, which start-up must not import.
_ROLES = ("latent", "timestep", "condition", "mask", "position")


@dataclass(frozen=True)
class Settings:
    # The dump's folder, as an absolute path.
    out: str
    side: Literal["train", "rollout"] | None = None
    values: Literal["boundary", "sample", "all"] = "boundary"
    # Step functions, as MODULE:FUNCTION.
    taps: tuple[str, ...] = ()
    # The classes to capture, in place of the DiTs that would be discovered.
    models: tuple[str, ...] = ()
    # ARGUMENT=ROLE, for the model's inputs whose roles cannot be told.
    roles: tuple[str, ...] = ()
    # Globs of the module paths to record; empty for all.
    sites: tuple[str, ...] = ()
    # The share of rows to keep.
    rows: float = 1.0
    # Bytes, for all the processes of a run together.
    budget: int = DEFAULT_BUDGET
    # Globs of the module paths whose operators are recorded.
    ops: tuple[str, ...] = ()
    # Whether backward passes and optimizer steps are looked into.
    loss: bool = True
    # Users' entries for the table of frameworks, as plain data.
    frameworks: tuple[dict[str, Any], ...] = ()
    # Capture one rollout's work in this many. None captures all of it, and in no windows.
    every: int | None = None
    # The windows that passed which `watch` leaves on the disk, and the windows after which capture ends.
    keep: int | None = None
    stop_after: int | None = None
    # Tells the processes of one `paritycheck dump -- COMMAND` from those of any other run.
    run: str = ""

    def __post_init__(self) -> None:
        if self.side not in (None, "train", "rollout"):
            raise InputError(f"side {self.side!r} is unknown. Give train or rollout.")
        if self.values not in ("boundary", "sample", "all"):
            raise InputError(f"values {self.values!r} is unknown. Give boundary, sample or all.")
        if not 0 < self.rows <= 1:
            raise InputError(f"rows {self.rows} is not a share. Give a number above 0 and at most 1, such as 0.25.")
        if self.budget <= 0:
            raise InputError(f"a budget of {self.budget} bytes leaves no room. Give a size such as 2GB.")
        for name, count in (("every", self.every), ("keep", self.keep), ("stop-after", self.stop_after)):
            if count is not None and not (type(count) is int and 1 <= count <= _MOST):
                raise InputError(f"{name} {count!r} is not a count. Give a whole number from 1 to {_MOST}.")
        if self.keep and not self.every:
            raise InputError("keep drops old windows, and this capture has none. Add --every N.")
        for stated in self.roles:
            if not stated.partition("=")[0] or stated.partition("=")[2] not in _ROLES:
                raise InputError(
                    f"role {stated!r} is not ARGUMENT=ROLE. Give an argument of the model's forward and one of "
                    f"{', '.join(_ROLES)}, such as s=timestep."
                )
        for tap in self.taps:
            module, _, function = tap.partition(":")
            if not all(name.isidentifier() for name in (*module.split("."), *function.split("."))):
                raise InputError(f"tap {tap!r} names no function. Give MODULE:FUNCTION, such as sde:sde_step.")


def budget_of(given: int | str | None, values: str) -> int:
    """In bytes, from a number, a size such as "2GiB", or nothing."""
    if given is None:
        return SAMPLE_BUDGET if values == "sample" else DEFAULT_BUDGET
    if not isinstance(given, str):
        return given
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", given.strip().lower())
    if match is None:
        raise InputError(f"--budget {given!r} is not a size. Give bytes, or a size such as 500MB or 2GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def encode(settings: Settings) -> str:
    # Start-up looks for a tapped module's name in this text, so the name must not be escaped.
    return json.dumps(asdict(settings), ensure_ascii=False, separators=(",", ":"))


def decode(text: str) -> Settings:
    fields = json.loads(text)
    for name in ("taps", "models", "roles", "sites", "ops", "frameworks"):
        fields[name] = tuple(fields.get(name, ()))
    return Settings(**fields)
