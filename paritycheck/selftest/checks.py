"""The checks. Each returns what it saw, or raises `Failed`."""

import contextlib
import copy
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from paritycheck.api.compare import compare
from paritycheck.dump.fingerprints import digest_array
from paritycheck.dump.opened import Stored
from paritycheck.dump.reader import open_dump
from paritycheck.dump.tokens import grouped, kept_tokens
from paritycheck.errors import InputError
from paritycheck.hooks.attach import attach, detach
from paritycheck.hooks.capture.process import device_name
from paritycheck.hooks.tensors.device import PINNED_BLOCK, hashes_on_device
from paritycheck.hooks.tensors.nested import dtype_name
from paritycheck.numerics.dtypes import DTYPES, cast, same_bits
from paritycheck.private import error_line
from paritycheck.result import Result
from paritycheck.selftest.model import CHANNELS, Dit, Echo, use_other_kernels

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# One row's tokens and channels: shorter than the kernel takes, unaligned, in several chunks, and with shared norms.
_SHAPES = ((3, 5), (37, 61), (700, 256), (2500, 24))
_FAULTY = "blocks.1.down"
# After these calls, few of a long run's rows are still chosen to keep tokens.
_EARLY_CALLS, _TIMED_CALLS = 8, 15


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    check: str
    passed: bool
    seen: str


def machine(device: torch.device) -> str:
    libraries = f"paritycheck {version('paritycheck')}, torch {torch.__version__}, Python {platform.python_version()}"
    return f"{libraries}, {platform.system()}\n{device}: {device_name(device)}"


def run_checks(device: torch.device) -> Iterator[Outcome]:
    for name, check in _CHECKS.items():
        with tempfile.TemporaryDirectory(prefix="paritycheck-") as folder, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                outcome = Outcome(name, True, check(device, Path(folder)))
            # Whatever the device does wrong is a line of the table.
            except Exception as error:
                outcome = Outcome(
                    name, False, str(error) if isinstance(error, Failed | InputError) else error_line(error)
                )
            finally:
                detach()
        yield outcome


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().view(torch.uint8).numpy().view(DTYPES[dtype_name(tensor.dtype)])


def _echoed(
    device: torch.device, folder: Path, values: Literal["boundary", "all"], large: bool = False
) -> Iterator[tuple[Stored, np.ndarray]]:
    """What the dump has of each row of many tensors, and what that row was."""
    given = [torch.randn(2, *shape).to(dtype) for dtype in _FLOATS for shape in _SHAPES]
    given += [one.mT.contiguous().mT for one in given[1 :: len(_SHAPES)]]
    given += [torch.randn(1, 1100, PINNED_BLOCK // 4096)] * large
    for number, tensor in enumerate(given):
        model, out = Echo(), folder / str(number)
        attach(model, out, side="rollout", values=values)
        # Every other one is made on a stream of its own.
        stream = torch.cuda.Stream(device) if device.type == "cuda" and number % 2 else None
        with torch.no_grad(), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            model(tensor.to(device))
        detach()
        if (dump := open_dump(out)).gaps:
            raise Failed(dump.gaps[0].partition(": ")[2])
        for row in range(len(tensor)):
            if (stored := dump.folders[0].events[0].site(row, "inner")) is None:
                raise Failed("a module's output was not recorded")
            yield stored, _as_array(tensor[row : row + 1])


def _named(stored: Stored) -> str:
    return f"a {stored.dtype} tensor of {list(stored.shape)}"


def _digests_and_tokens(device: torch.device, folder: Path) -> str:
    rows = [*_echoed(device, folder, "boundary")]
    for stored, values in rows:
        if stored.digest != digest_array(values):
            raise Failed(f"the digest of {_named(stored)} is not the CPU's")
        if (tokens := stored.tokens()) is None:
            raise Failed(f"no tokens were kept of {_named(stored)}")
        whole = values.reshape(tokens.grid)
        norms = grouped(np.sqrt(np.square(whole.astype(np.float64)).sum((0, 2))), tokens.grid)
        if not same_bits(tokens.values, whole.take(kept_tokens(tokens.grid), 1)) or not np.allclose(
            tokens.norms, norms
        ):
            raise Failed(f"the kept tokens or the norms of {_named(stored)} are not the CPU's")
    if device.type == "cuda" and not hashes_on_device(torch.zeros(1, device=device)):
        raise Failed("they are right, but Triton does not work here, so every tensor is copied to the host")
    return f"those of {len(rows)} rows equal the CPU's"


def _copies(device: torch.device, folder: Path) -> str:
    size = 0
    for stored, values in _echoed(device, folder, "all", large=True):
        if (kept := stored.load()) is None or not same_bits(kept, values):
            raise Failed(f"the copy of {_named(stored)} is wrong")
        size += values.nbytes
    return f"{size / 1e6:.0f} MB arrived unchanged, although each tensor was then overwritten"


def _casts(device: torch.device, folder: Path) -> str:
    """Every upper half of an fp32, with the lower halves at which rounding turns."""
    lower = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lower).view(np.float32)
    values = values[~np.isnan(values)]
    for dtype in _FLOATS[:2]:
        if not same_bits(_as_array(torch.from_numpy(values).to(device).to(dtype)), cast(values, dtype_name(dtype))):
            raise Failed(f"the device rounds to {dtype_name(dtype)} in another way than `compare` does")
    return f"{len(values):,} values round to bf16 and fp16 as in `compare`"


def _judged(device: torch.device, folder: Path, dtype: torch.dtype, change: Callable[[Dit], object]) -> Result:
    """A trainer and a changed rollout, from a default dump and a checkpoint."""
    train = Dit(64, 2).to(dtype)
    torch.save(train.state_dict(), folder / "weights.pt")
    change(rollout := copy.deepcopy(train.to(device)))
    calls = [(torch.randn(1, CHANNELS, 24, 24).to(device, dtype), torch.rand(1).to(device, dtype)) for _ in range(2)]
    expected = [train(*call) for call in calls]
    attach(rollout, folder / "dump", side="rollout")
    attach(train, side="train")
    # With grad, as the trainer's, since torch may choose another kernel without.
    outputs = [model(*call) for model in (rollout, train) for call in calls]
    detach()
    if not all(map(torch.equal, outputs[len(calls) :], expected)):
        raise Failed("the model's output under capture is not what it was without")
    model = f"{Dit.__module__}:{Dit.__name__}"
    return compare(folder / "dump", accept="rounding", model=model, weights=folder / "weights.pt", device=str(device))


def _expect(result: Result, *verdicts: str) -> None:
    if result.verdict not in verdicts:
        why = [*(f"{one.site}: {one.summary}" for one in result.standing), *result.doubts, ""][0]
        raise Failed(f"the verdict is {result.verdict}. {why}")


def _parity(device: torch.device, folder: Path) -> str:
    _expect(result := _judged(device, folder, torch.bfloat16, lambda dit: None), "parity")
    return f"{result.tensors.compared} tensors bit-exact, and the output is as without capture"


def _harmless(dtype: torch.dtype, device: torch.device, folder: Path) -> str:
    _expect(result := _judged(device, folder, dtype, use_other_kernels), "equivalent")
    reach = max(one.reach for one in result.acceptance.accuracy) if result.acceptance else 0
    return f"equivalent, at {reach:.0%} of the nearest limit"


def _fault(change: Callable[[Tensor], Tensor], device: torch.device, folder: Path) -> str:
    def plant(dit: Dit) -> None:
        use_other_kernels(dit)
        dit.get_submodule(_FAULTY).register_forward_hook(lambda module, args, output: change(output))

    _expect(result := _judged(device, folder, torch.bfloat16, plant), "mismatch")
    if (first := result.findings[0]).site != _FAULTY or first.accepted:
        raise Failed(f"it was planted at {_FAULTY}, and the first finding is at {first.site}")
    return f"found at {_FAULTY}: {(first.title or first.cause).partition(',')[0]}"


def _without_a_tile(output: Tensor) -> Tensor:
    return output.index_fill(1, torch.arange(20, 24, device=output.device), 0)


def _cost(device: torch.device, folder: Path) -> str:
    """It cannot fail by its time, which depends on what else the machine runs."""
    width, side, dtype = (256, 32, torch.float32) if device.type == "cpu" else (1536, 64, torch.bfloat16)
    plain = Dit(width, 4).to(device, dtype)
    attach(watched := copy.deepcopy(plain), folder / "dump", side="rollout")

    @torch.no_grad()
    def seconds(model: Dit) -> float:
        latent, timestep = torch.randn(2, CHANNELS, side, side).to(device, dtype), torch.ones(2).to(device, dtype)
        start = time.perf_counter()
        model(latent, timestep).sum().item()
        return time.perf_counter() - start

    turns = [(seconds(watched), seconds(plain)) for _ in range(_EARLY_CALLS + _TIMED_CALLS)][_EARLY_CALLS:]
    detach()
    if gaps := open_dump(folder / "dump").gaps:
        raise Failed(gaps[0].partition(": ")[2])
    captured, bare = map(statistics.median, zip(*turns, strict=True))
    return f"{captured / bare:.2f} times a forward of {bare * 1000:.1f} ms, at width {width}"


_CHECKS: dict[str, Callable[[torch.device, Path], str]] = {
    "digests and tokens": _digests_and_tokens,
    "casts": _casts,
    "copies": _copies,
    "equal models": _parity,
    **{f"other kernels, {dtype_name(dtype)}": partial(_harmless, dtype) for dtype in _FLOATS},
    "a layer 1% off": partial(_fault, lambda output: (output.float() * 1.01).to(output.dtype)),
    "an unwritten tile": partial(_fault, _without_a_tile),
    "cost of capture": _cost,
}
