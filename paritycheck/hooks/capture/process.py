"""Describe this process, and the settings of torch that can change a result's bits."""

import os
import platform
import re
import socket
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

from paritycheck.dump.fingerprints import DIGEST
from paritycheck.dump.living import born
from paritycheck.dump.schema import Process, Scalar
from paritycheck.hooks.boot.settings import Settings

_LIBRARIES = ("diffusers", "peft", "sglang", "transformers", "triton", "vllm", "vllm_omni")
_VARIABLES = ("MKL_CBWR", "ONEDNN_MAX_CPU_ISA", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")


def describe(settings: Settings) -> Process:
    """What is known when torch has just been imported."""
    rank, world_size, job = place_in_job()
    return Process(
        digest=DIGEST,
        host=socket.gethostname(),
        pid=os.getpid(),
        parent_pid=os.getppid(),
        # A file name that is not UTF-8 reaches Python as surrogates, which JSON cannot hold.
        command=tuple(word.encode(errors="replace").decode() for word in _command()),
        started=time.time_ns(),
        born=born(os.getpid()),
        run=settings.run,
        libraries={"python": sys.version.split()[0], "torch": str(torch.__version__)},
        values=settings.values,
        site_filter=settings.sites,
        taps=settings.taps,
        rank=rank,
        world_size=world_size,
        job=job,
    )


def _command() -> list[str]:
    """A child of multiprocessing is started with that library's code, and is then given its parent's arguments."""
    is_child = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
    return [*sys.orig_argv[:1], *sys.argv] if is_child and sys.argv[:1] != ["-c"] else sys.orig_argv


def libraries(device: torch.device) -> dict[str, str]:
    versions = {}
    # A build for CUDA has these versions on a CPU too, where they decide no bit.
    if device.type == "cuda":
        versions = {"cuda": str(torch.version.cuda or torch.version.hip), "cudnn": str(torch.backends.cudnn.version())}
    for name in _LIBRARIES:
        if name in sys.modules:
            version = vars(sys.modules[name]).get("__version__")
            found = next(iter(metadata.distributions(name=name)), None)
            versions[name] = str(version or (found.version if found else "unknown"))
    return versions


def place_in_job() -> tuple[int, int, str]:
    """The rank, the world size, and a name that the ranks of one job share."""
    distributed = torch.distributed
    meeting = f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"
    if distributed.is_available() and distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
        store = distributed.distributed_c10d._get_default_store()
        while isinstance(store, distributed.PrefixStore):
            store = store.underlying_store
        if isinstance(store, distributed.TCPStore):
            meeting = f"{store.host}:{store.port}"
        elif isinstance(store, distributed.FileStore):
            meeting = store.path  # type: ignore[attr-defined]
    else:
        rank, size = _number("RANK", 0), max(1, _number("WORLD_SIZE", 1))
    if size == 1:
        return rank, size, f"{socket.gethostname()}:{os.getpid()}"
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    # torchrun's default run id is a constant. On one node, its agent tells two launches on the same port apart.
    if run == "none" and _number("LOCAL_WORLD_SIZE", 0) == size:
        run = str(os.getppid())
    return rank, size, f"{meeting}/{run}" if run else meeting


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    # Libraries choose their kernels by the model, so two CPUs with one instruction set can round differently.
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"cpu {model[1].strip() if model else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def flags(device: torch.device) -> dict[str, Scalar]:
    cuda = torch.backends.cuda
    attention = {"flash": cuda.flash_sdp_enabled(), "math": cuda.math_sdp_enabled()}
    found: dict[str, Scalar] = {"device": device.type, "deterministic": torch.are_deterministic_algorithms_enabled()}
    if device.type == "cuda":
        attention |= {"efficient": cuda.mem_efficient_sdp_enabled(), "cudnn": cuda.cudnn_sdp_enabled()}
        found |= {
            "tf32_matmul": _tf32(cuda.matmul, cuda.matmul),
            "tf32_conv": _tf32(getattr(torch.backends.cudnn, "conv", None), torch.backends.cudnn),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "fp16_reduced_reduction": cuda.matmul.allow_fp16_reduced_precision_reduction,
            "bf16_reduced_reduction": cuda.matmul.allow_bf16_reduced_precision_reduction,
        }
    else:
        found |= {"threads": torch.get_num_threads(), "mkldnn": torch._C._get_mkldnn_enabled()}
        matmul = getattr(torch.backends.mkldnn, "matmul", None)
        found["fp32_matmul"] = getattr(matmul, "fp32_precision", "none").replace("none", "ieee")
    found["attention_backends"] = ",".join(name for name, enabled in attention.items() if enabled)
    return found | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _tf32(new: object, old: object) -> bool:
    """Since torch 2.9, reading the old switch raises once the new one has been set."""
    precision = getattr(new, "fp32_precision", None)
    return bool(getattr(old, "allow_tf32", False)) if precision is None else precision == "tf32"
