"""The result tree. Every report is rendered from it, and `--json` is its fields."""

from dataclasses import dataclass, field
from typing import Literal

from paritycheck.result.acceptance import Acceptance
from paritycheck.result.log_probs import LogProb
from paritycheck.result.loss import Loss
from paritycheck.result.nft import NftFigures
from paritycheck.result.standards import Bound, Series, StandardCheck, WaiverUse
from paritycheck.result.windows import Onset, WindowVerdict

Verdict = Literal["parity", "equivalent", "mismatch", "inconclusive"]
Confidence = Literal["confirmed", "likely"]
# What a line of the ledger means for the verdict. A judged tensor decides by its bits.
Standing = Literal["judged", "excused", "doubt", "fault"]

DEFAULT_CLIP_RANGE = 1e-4
# The verdicts that exit 0.
PASSES: tuple[Verdict, ...] = ("parity", "equivalent")


@dataclass(frozen=True, kw_only=True)
class LedgerEntry:
    """The rows, steps or sites of one side that share a disposition. docs/verdict.md lists the dispositions."""

    # None for what concerns the capture as a whole.
    side: str | None
    what: Literal["row", "step", "site", "capture"]
    disposition: str
    effect: Standing
    count: int
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Rows:
    """`paired` counts judged rows. `not_judged` is the sum of the six counts after it."""

    paired: int = 0
    unpaired_train: int = 0
    not_judged: int = 0
    reference: int = 0
    off_policy: int = 0
    in_doubt: int = 0
    left_out: int = 0
    # Passes without grad that replay no rollout, such as a warm-up or an evaluation.
    stray: int = 0
    ignored: int = 0
    # Among unpaired_train: rows with several possible partners.
    ambiguous: int = 0
    rollout: int = 0
    warm_up: int = 0


@dataclass(frozen=True, kw_only=True)
class Tensors:
    compared: int = 0
    bit_exact: int = 0
    dtype_mismatches: int = 0
    shape_mismatches: int = 0


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The size of the difference over `tensors` unequal tensors of equal shape. A NaN against a number is infinite."""

    tensors: int
    elements: int
    # Elements whose values or signs differ; 0 when the dtype alone does.
    count: int
    max_abs: float
    # Over all the elements.
    mean_abs: float
    # The largest of max|left - right| / max|right|, taken for each tensor.
    max_rel: float
    # In the coarser of the two dtypes.
    max_ulps: int
    # How many differing elements are within 1, 2, 4, 16 and 256 ULPs, and how many beyond.
    ulps: tuple[int, ...] = ()
    first_index: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Site:
    """One site over all judged rows; for plain files, one name. Pairs are in the order of `Result.sides`."""

    site: str
    compared: int
    bit_exact: int
    dtype_mismatches: int = 0
    shape_mismatches: int = 0
    # Those of the first unequal tensor, or of the first tensor.
    dtypes: tuple[str, str] = ("", "")
    shapes: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    # (step, compared, bit_exact)
    steps: tuple[tuple[int, int, int], ...] = ()
    difference: Difference | None = None
    # The norm of left - right over the larger norm, in a few rows. Inside the DiT it is that of the kept tokens.
    distance: float | None = None
    # Some unequal tensor has other dtypes than `dtypes`.
    mixed_dtypes: bool = False
    # The reason of the waiver that covers every unequal tensor here.
    waived: str | None = None
    # Under `--accept`: its differences are shown to be of an accepted kind, or could not be judged.
    accepted: bool = False
    undecided: bool = False

    @property
    def fails(self) -> bool:
        return self.bit_exact < self.compared and not (self.waived is not None or self.accepted or self.undecided)


@dataclass(frozen=True, kw_only=True)
class Place:
    side: str
    what: Literal["call", "step", "forward"]
    # FILE:LINE
    location: str


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What one side of a comparison ran."""

    side: str
    command: str
    model: str
    # When its first process started, in UTC.
    date: str
    libraries: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Finding:
    # The id of its rule.
    cause: str
    site: str
    confidence: Confidence
    summary: str
    fix: str
    evidence: tuple[str, ...] = ()
    # What was seen, for a finding whose rule names no cause. Reports call it by this.
    title: str | None = None
    # Unequal tensors are what it explains.
    explains_tensors: bool = False
    # Which variety of its cause it is, where those have different fixes.
    kind: str | None = None
    # Every site with this cause, the first included.
    sites: tuple[str, ...] = ()
    # Unequal tensors that follow from it.
    downstream: int = 0
    # None where there is no DiT output to ask about, or the finding lies after it.
    reaches_output: bool | None = None
    # The recipe keys that would remove it, as `--set` takes them.
    settings: dict[str, str] = field(default_factory=dict)
    # The command that captures the values which would settle it.
    capture: str | None = None
    # For each side that recorded it: the file and line of the call or the `forward` that the finding is about.
    places: tuple[Place, ...] = ()
    # Waivers cover all of its sites.
    waived: bool = False
    # It says only that a module differs on equal inputs and weights, which `--accept rounding` looks into.
    may_be_rounding: bool = False
    accepted: bool = False

    @property
    def all_sites(self) -> tuple[str, ...]:
        return self.sites or (self.site,)

    @property
    def is_rounding(self) -> bool:
        """As far as the dumps show without a replay."""
        return self.may_be_rounding and self.cause != "unknown"


@dataclass(frozen=True, kw_only=True)
class EntryDtype:
    site: str
    dtypes: tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """|left - right| of one tensor, folded to two dimensions; a cell is the maximum of the elements it covers."""

    site: str
    shape: tuple[int, ...]
    cells: tuple[tuple[float, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """Sites that were recorded and not compared."""

    one_sided: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    # They share a name but not a meaning.
    incomparable: tuple[str, ...] = ()
    # They are sharded, and their values were not kept.
    sharded: tuple[str, ...] = ()
    # None where there is no step to observe, as with plain files.
    step_observed: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What was measured, before any rule or policy had its say."""

    # ("train", "rollout"), or ("left", "right") for two runs and for plain files.
    sides: tuple[str, str] = ("left", "right")
    paths: tuple[str, ...] = ()
    origins: tuple[Origin, ...] = ()
    rows: Rows = Rows()
    tensors: Tensors = Tensors()
    first_divergence: str | None = None
    entry_dtypes: tuple[EntryDtype, ...] = ()
    # In execution order.
    sites: tuple[Site, ...] = ()
    log_prob: LogProb | None = None
    # None where no trainer ran.
    loss: Loss | None = None
    # None unless it is an NFT run.
    nft: NftFigures | None = None
    heat_map: HeatMap | None = None
    coverage: Coverage = Coverage()
    # Every captured row, step and site. A result adds the faults and doubts of the capture as a whole.
    ledger: tuple[LedgerEntry, ...] = ()
    # Where the capture ended, if the run may have gone on.
    stopped: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result(Facts):
    verdict: Verdict = "inconclusive"
    findings: tuple[Finding, ...] = ()
    # Reasons for a mismatch other than unequal tensors. No waiver lifts them.
    failures: tuple[str, ...] = ()
    # Reasons why a pass cannot be claimed.
    doubts: tuple[str, ...] = ()
    # For an inconclusive verdict, the command that would settle it.
    command: str | None = None
    notes: tuple[str, ...] = ()
    # What may spoil training though the bits agree. Only under `strict` do they change the verdict.
    warnings: tuple[str, ...] = ()
    waivers: tuple[WaiverUse, ...] = ()
    # The narrowest waivers that would let the unequal sites pass.
    tightest: tuple[Bound, ...] = ()
    acceptance: Acceptance | None = None
    standard: StandardCheck | None = None
    metrics: tuple[Series, ...] = ()
    strict: bool = False
    # Under `--every`: each window's verdict, and when a fault began. A result of `watch` has its own window alone.
    windows: tuple[WindowVerdict, ...] = ()
    onset: Onset | None = None

    @property
    def numbers(self) -> dict[str, int | float]:
        """The last window's figures, as wandb and TensorBoard take them."""
        return self.windows[-1].numbers if self.windows else {}

    @property
    def standing(self) -> tuple[Finding, ...]:
        """The findings that are neither waived nor accepted."""
        return tuple(finding for finding in self.findings if not (finding.waived or finding.accepted))
