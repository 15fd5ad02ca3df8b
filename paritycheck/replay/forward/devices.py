"""Which device a replay runs on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from paritycheck.errors import InputError

# A GPU with less of its memory free is taken to be another program's, which the replay could starve.
_FREE = 0.8
# How the allocators and libraries that raise a plain RuntimeError say it.
_NO_MEMORY = ("out of memory", "allocate memory", "ALLOC_FAILED")


def chosen_device(name: str | None) -> torch.device:
    """The one that is named, or else the GPU with the most free memory among the idle ones, or else the CPU."""
    if name is not None:
        return named_device(name)
    rooms = {index: _room(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)}
    idle = [index for index, (free, total) in rooms.items() if free > _FREE * total]
    return torch.device("cuda", max(idle, key=lambda index: rooms[index][0])) if idle else torch.device("cpu")


def named_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        # A device that holds no values, such as meta, fails here too.
        torch.zeros(1, device=device).cpu()
    # torch raises several kinds of error for a device that it lacks.
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"--device {name[:100]!r} cannot be used: {cause}. Give cpu, or a GPU such as cuda:0."
        ) from None
    return device


def _room(index: int) -> tuple[int, int]:
    """Free and total bytes. NVML is asked first, since CUDA would answer only after taking memory on that GPU."""
    try:
        total = torch.cuda.get_device_properties(index).total_memory
        return total - torch.cuda.device_memory_used(index), total
    # NVML has errors of its own, and may not be installed.
    except Exception:
        try:
            return torch.cuda.mem_get_info(index)
        except RuntimeError:
            return 0, 1


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or is_out_of_memory(error.__cause__)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without TF32, which a caller's process may have turned on."""
    with ExitStack() as stack:
        for backend, name, exact in _precision_switches(device):
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, exact)
        yield


def _precision_switches(device: torch.device) -> list[tuple[object, str, object]]:
    """Since torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set, so the newer one is used."""
    backends = torch.backends
    on_cuda = device.type == "cuda"
    if not hasattr(backends.cudnn, "conv"):
        return [(one, "allow_tf32", False) for one in (backends.cuda.matmul, backends.cudnn) if on_cuda]
    library: Any = backends.cudnn if on_cuda else backends.mkldnn
    return [
        (one, "fp32_precision", "ieee") for one in (backends.cuda.matmul if on_cuda else library.matmul, library.conv)
    ]
