"""The standard's file, and the config file that holds waivers and tolerances. docs/standards.md describes both."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from paritycheck.dump.schema import Count, Hex, Side
from paritycheck.errors import InputError
from paritycheck.files import write_whole
from paritycheck.numerics.dtypes import DTYPES, short
from paritycheck.private import recipe_setting
from paritycheck.textfiles import MAX_FILE_BYTES, convert, parse_json, read_text, read_toml, refuse_newer

FORMAT_VERSION = 2
MAX_INTEGER = 2**63 - 1

Number = Annotated[int, Meta(ge=-MAX_INTEGER, le=MAX_INTEGER)] | float
Limit = Annotated[float, Meta(ge=0, le=1e300)]
Metrics = dict[str, tuple[tuple[Number | None, Number], ...]]
Provenance = dict[str, str]


def redacted(provenance: Provenance) -> Provenance:
    """What may be printed or committed of a recipe, one of whose values may be a secret."""
    return {key: recipe_setting(key.removeprefix("recipe."), value) for key, value in provenance.items()}


class Waiver(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    site: str
    reason: str
    dtypes: tuple[str, str] | None = None
    max_ulps: Count | None = None
    max_rel: Limit | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("a waiver needs a reason")
        if self.dtypes is None and self.max_ulps is None and self.max_rel is None:
            raise ValueError("a waiver needs dtypes, max_ulps or max_rel")
        if self.dtypes and len({*map(short, self.dtypes)} & {*map(short, DTYPES)}) != 2:
            raise ValueError(f"a waiver's dtypes are two of {', '.join(map(short, DTYPES))}")


class Tolerance(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    rtol: Limit = 0.0
    atol: Limit = 0.0


class Config(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    waivers: tuple[Waiver, ...] = ()
    # By a metric's name or glob.
    tolerances: dict[str, Tolerance] = {}
    # The kinds of difference that are let pass, as `--accept` takes them.
    accept: tuple[str, ...] = ()

    def over(self, standard: "Config | None") -> "Config":
        """These rules with a standard's. They replace those of the same pattern."""
        old = standard or Config()
        replaced = {waiver.site for waiver in self.waivers}
        waivers = (*(waiver for waiver in old.waivers if waiver.site not in replaced), *self.waivers)
        accept = tuple(dict.fromkeys((*old.accept, *self.accept)))
        return Config(waivers=waivers, tolerances=old.tolerances | self.tolerances, accept=accept)


class Portable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    parity: bool
    rows: Count
    sites: Count
    tensors: Count
    step_observed: bool
    # "train fp16, rollout fp16", by site.
    entry_dtypes: dict[str, str]
    log_prob_bound: Limit | None


class SideDigests(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`total` decides. The rest only says where a run left."""

    rows: Count
    total: Hex
    # Of the sites' names, in order.
    sites: Hex
    # A step's digest, then a short mark for each site.
    steps: dict[str, Annotated[str, Meta(pattern=r"^[0-9a-f]{16}( [A-Za-z0-9+/]+)?\Z")]]


class ClassRecord(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The bit-for-bit part, for one hardware and library class."""

    digests: Annotated[dict[Side, SideDigests], Meta(min_length=1)]
    # "<digest> <norm>" of each update's gradient.
    gradients: dict[str, Annotated[str, Meta(pattern=r"^[0-9a-f]{16} (inf|\d+(\.\d+)?(e[+-]\d+)?)\Z")]] = {}
    # None for the class recorded last: its own are at the top of the file, where miles_diffusion's checker looks.
    metrics: Metrics | None = None
    provenance: Provenance | None = None


class Standard(Config, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    meta: dict[str, object] = {}
    metrics: Metrics
    # 0 for a file that miles_diffusion wrote.
    format: Annotated[int, Meta(ge=0)] = 0
    provenance: Provenance = {}
    portable: Portable | None = None
    classes: dict[str, ClassRecord] = {}

    def metrics_of(self, record: ClassRecord) -> Metrics:
        return self.metrics if record.metrics is None else record.metrics

    def provenance_of(self, record: ClassRecord | None) -> Provenance:
        if record is not None and record.provenance is not None:
            return redacted(record.provenance)
        commit = self.meta.get("commit")
        return redacted(self.provenance) or ({"commit": commit} if isinstance(commit, str) else {})


def load_standard(path: Path) -> Standard:
    advice = "Restore the standard from version control, or delete it and record it again."
    data = parse_json(read_text(path), str(path), advice)
    if isinstance(data, dict) and "verdict" not in data:
        refuse_newer(data, path, FORMAT_VERSION)
    if not isinstance(data, dict) or "metrics" not in data or "verdict" in data:
        raise InputError(f"{path}: not a standard. Give a file that `paritycheck record` or miles_diffusion wrote.")
    return convert(data, Standard, path, "Mend that field; docs/standards.md describes them.")


def load_config(path: Path | None) -> Config:
    return Config() if path is None else convert(read_toml(path), Config, path, "See docs/standards.md.")


def save_standard(path: Path, standard: Standard) -> None:
    """Laid out as miles_diffusion lays its own out, and put in place by a rename."""
    text = json.dumps({"meta": {}} | msgspec.to_builtins(standard), indent=2, sort_keys=True) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path}: it would pass the limit of {MAX_FILE_BYTES >> 20} MiB. Choose with --metric GLOB.")
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text.encode())
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}), and is unchanged. Check its folder.") from None
