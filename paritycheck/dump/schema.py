"""What a dump holds. docs/dump-format.md is the specification."""

import signal
import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct

from paritycheck.model.view import ModelView

FORMAT_VERSION = 3

PROCESS_FILE = "process.json"
CLASSES_FILE = "classes.txt"
NOTES_FILE = "notes.txt"
METRICS_FILE = "metrics.jsonl"
RECIPE_FILE = "recipe.toml"
# It is there while a recipe runs.
PAIRED_MARKER = "run-paired.incomplete"
COMMAND_FILE = "command.json"
# Its size is the number of records that were written, so that the loss of the last ones shows.
COUNT_FILE = "count"
# The names of a process folder's other files, one a line, so that the loss of any shows.
FILES_FILE = "files.txt"
# In that list, it stands before the name of a file that the process has deleted again.
DELETED = "-"
# Beside the process folders: how a command ended, and the names of one process's folders that have records.
ENDINGS, ROSTERS = "ending-*.json", "folders-*.txt"
MAX_JSON_BYTES = 64 << 20
# The state of a capture is a file's suffix, since a rename succeeds on a full disk.
WHOLE, CAPPED, INCOMPLETE = ".ok", ".capped", ".incomplete"
STATUS_STEM = "status"
# In a window's folder: nothing more will be written to it, and its process has ended its capture.
CLOSED_FILE, ENDED_FILE = "closed", "ended"
# Under `--keep`: the names of the folders that were deleted, their windows' verdicts, and a folder's last suffix.
DROPPED_FILE, VERDICTS_FILE, DROPPING = "dropped.txt", "dropped.jsonl", ".dropping"
# Beside the processes' folders: the weights that are stored once for the whole run.
WEIGHTS_FOLDER = "weights"
# The files that hold the sampled rows' tokens.
SAMPLES = "sample-*-*.safetensors"
# In a call's record: the array of its modules' sketches, and the metadata that holds their digest.
SITE_SKETCHES = "site_sketches"


FROM_NUMBER = ("number",)

Side = Literal["train", "rollout"]
Values = Literal["boundary", "sample", "all"]
Exit = Literal["clean", "interrupted", "failed"]
# The exit codes of `timeout` and of the signals by which people end a loop that has no end.
ON_PURPOSE = (124, *(128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)))
Scalar = bool | int | float | str | None
Count = Annotated[int, Meta(ge=0, le=2**62)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=32)]
Hex = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]


# What a process counts: its own rollouts, its optimizer's updates, or versions of its weights.
Unit = Literal["rollouts", "updates", "versions"]


class Window(Struct, frozen=True, kw_only=True):
    """Under `--every`, the stretch of a process's work that one folder holds."""

    every: Annotated[int, Meta(ge=1, le=2**62)]
    keep: Annotated[int, Meta(ge=1)] | None = None
    unit: Unit
    # How many of them had gone before.
    first: Count
    opened: Count
    trains: bool


class Process(Struct, frozen=True, kw_only=True):
    """process.json: one captured process."""

    format: int = FORMAT_VERSION
    digest: str
    host: str
    pid: int
    parent_pid: int = 0
    # The launcher, and the file or module that it ran. No argument is kept.
    command: tuple[str, ...] = ()
    started: Count = 0
    # When the process began, as its kernel counts it. A later process with the same id has another.
    born: float | None = None
    # The token of the `paritycheck dump` that started it.
    run: str = ""
    rank: Count = 0
    world_size: Annotated[int, Meta(ge=1, le=2**20)] = 1
    # Equal among the ranks of one job, and different between jobs.
    job: str = ""
    libraries: dict[str, str] = {}
    device: str = ""
    values: Values = "boundary"
    # Rows whose key is at or above this fraction were left out.
    row_fraction: float = 1.0
    site_filter: tuple[str, ...] = ()
    # The step functions that were asked for, as MODULE:FUNCTION.
    taps: tuple[str, ...] = ()
    # The ending files that lay beside the folder when it was made.
    endings: tuple[str, ...] = ()
    # How the process ended, or was detached. It is in the last of its folders.
    exit: Exit | None = None
    # It is no worker of Ray or multiprocessing, so only a kill keeps it from saying how it ended.
    reports_exit: bool = False
    window: Window | None = None


class Ending(Struct, frozen=True, kw_only=True):
    """ending-<host>-<pid>.json: how the command under `paritycheck dump` ended."""

    # Those of `paritycheck dump` itself.
    host: str
    pid: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    # As a shell gives it; None until the command has ended.
    code: int | None = None
    # `dump` was itself told to end. A launcher then exits with a code of its own, such as torchrun's 1.
    interrupted: bool = False
    # The names of the process folders that had records by then.
    folders: tuple[str, ...] = ()
    # The files beside them on which a verdict may rest.
    files: tuple[str, ...] = ()


class Slot(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One tensor of a call, in execution order.

    `site` is a site's name for the roles input, output and step. An argument (a module's input) is named
    `<module>(<parameter>)` and an operator's result `<module>@<index>:<operator>`; neither is judged.
    """

    site: str
    role: Literal["input", "argument", "output", "op", "step"]
    # The path of the module that the tensor entered or left; empty for the DiT itself.
    module: str = ""
    dtype: str
    # One row's shape: the first dimension is divided by the batch size when `split`.
    shape: Shape
    strides: tuple[int, ...] = ()
    # False: every row has the whole tensor, as with broadcast cond. A tensor that could be either has two slots.
    split: bool = True
    # The earlier slot whose unchanged tensor this is. Such a slot has no digest of its own.
    source: Count | None = None
    # An operator's input dtypes, or the dtype that a step tensor had before it was widened to float32. For a timestep
    # that was given as a Python number, `FROM_NUMBER`.
    from_dtypes: tuple[str, ...] = ()


class Lora(Struct, frozen=True, kw_only=True):
    state: Literal["active", "merged", "off"]
    scale: float = 1.0
    rank: int = 0
    dropout: float = 0.0


class Module(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A module as a call found it."""

    path: str
    # Qualified class name; for a LoRA wrapper, that of its base layer.
    cls: str
    # Its plain attributes, such as eps, p or the attention processor, and `training` where it has dropout.
    settings: dict[str, Scalar] = {}
    lora: Lora | None = None
    # FILE:LINE of its forward, unless that is one of torch's own.
    source: str | None = None


class Layout(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """layout-<id>.json: what many calls have in common."""

    # Qualified name of the DiT's class, without FSDP's subclass; of the function, for a step.
    model: str
    slots: tuple[Slot, ...]
    modules: tuple[Module, ...] = ()
    # The call's arguments that are not tensors, or a step's settings: guidance_scale, noise_level, sde_type.
    arguments: dict[str, Scalar] = {}
    # Device, thread count, TF32, determinism, attention backend and the like.
    flags: dict[str, Scalar] = {}
    # Which part of a sharded engine ran the call: (index, size) under tp, sp and cfg, where the size is above 1.
    parallel: dict[str, tuple[Count, Count]] = {}
    # The DiT's constructor config as JSON text.
    config: str = ""
    # For a call: where its batch lies, and the roles of its inputs.
    view: ModelView | None = None
    # The local folder or file that the model was loaded from, where its library says.
    checkpoint: str = ""


class Weight(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A parameter or buffer as the forward saw it. A LoRA wrapper's are weight, bias, lora_A and lora_B."""

    module: str
    name: str
    dtype: str
    shape: Shape
    digest: Hex
    # Digests of the tensor cast to float32, bfloat16 and float16; they prove a cast without the values.
    casts: dict[str, Hex] = {}
    # Digests of the casts to half precision, widened again: equal to casts["float32"] if nothing is lost.
    round_trips: dict[str, Hex] = {}
    zero: bool = False
    # For an adapter's factor, a sum over its elements in bf16 that their order does not change. Slices' sums add up.
    unordered: int | None = None
    buffer: bool = False


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `record` metadata of <seq>.safetensors: a call, a step, a tap or an optimizer update."""

    kind: Literal["call", "step", "tap", "update"]
    seq: Count
    # Wall clock at the end of the event, in nanoseconds.
    time: Count
    # Set by --side or by the engine's class; otherwise the comparator infers it.
    side: Side | None = None
    layout: Hex | None = None
    weights: Hex | None = None
    batch: Count = 0
    # The rows of the batch that were kept; None for all.
    rows: tuple[Count, ...] | None = None
    # For each site whose rows differ in shape, that of each row of the batch. Its slot has 0 where they differ.
    shapes: dict[str, tuple[Shape, ...]] = {}
    # Which model object of this process was called.
    instance: int = 0
    # The output (for a step, model_output) requires grad, or will once a checkpoint has run the call again.
    grad: bool = False
    # The input sites whose tensor requires grad, as a learned prompt does.
    learned: tuple[str, ...] = ()
    # An optimizer holds one of the instance's parameters.
    held: bool = False
    # The active adapters' names: None for a model without any, empty when they are switched off.
    adapters: tuple[str, ...] | None = None
    autocast: str | None = None
    optimizer_steps: Count = 0
    # FILE:LINE of the program's call.
    place: str | None = None
    used_rng: bool = False
    # Torch's default generators were drawn from between the call before and this one, or may have been.
    drew_before: bool = True
    # What `paritycheck.label` called the pass. Its other two names are sides.
    label: Literal["reference", "ignore"] | None = None
    # Only the boundary could be seen.
    compiled: bool = False
    # What the engine knows: the request's ordinal in this process, the step index, the CFG branch and warm-up.
    request: int | None = None
    step: int | None = None
    branch: Literal["positive", "negative"] | None = None
    warm_up: bool = False
    # The request asked the engine for a rollout, so each of its steps should have a record.
    rollout: bool = False
    # A step that drew its next latent, where others score a given one.
    drew: bool = False
    # For an update, the instances whose parameters the optimizer holds.
    holds: tuple[int, ...] = ()


def record_file(seq: int) -> str:
    return f"{seq:08d}.safetensors"


def ending_file(ending: Ending) -> str:
    return ENDINGS.replace("*", f"{ending.host}-{ending.pid}")


def layout_file(layout_id: str) -> str:
    return f"layout-{layout_id}.json"


def values_file(number: int) -> str:
    return f"values-{number:08d}.safetensors"


def sample_file(key: int, number: int) -> str:
    return f"sample-{key:016x}-{number:08d}.safetensors"


def tokens_name(key: int) -> str:
    """In a sample's file, the kept tokens of the tensor with this digest."""
    return f"tokens-{key:016x}"


def shared_file(key: int) -> str:
    return f"weight-{key:016x}.safetensors"


def weights_file(weights_id: str) -> str:
    return f"weights-{weights_id}.safetensors"


def as_number(value: Scalar) -> float | None:
    """None for a setting that is no number, or a whole number that no float can hold."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < sys.float_info.max_exp):
        return float(value)
    return None
