"""Start the engine's host and torchrun, watch them, and end them with all their descendants."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from paritycheck.errors import InputError
from paritycheck.paired.recipe.schema import Recipe

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$", re.MULTILINE)
_SIGNAL = re.compile(r"Signal \d+ \((?!SIGTERM)\w+\) received|A worker was killed by .*")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What a process says when another has failed first.
_ECHOES = re.compile(
    r"ChildFailedError|^EOFError|NoResultError|Connection (closed|reset) by peer|exited during initialization"
)
_LOG_TAIL = 2**20


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    mailbox: Path
    log: Path

    def check(self) -> None:
        if self.process.poll() is not None:
            raise self.failure()

    def failure(self) -> InputError:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _LOG_TAIL))
            text = file.read().decode(errors="replace")
        code = self.process.returncode
        cause = f"it was killed by {signal.Signals(-code).name}" if code < 0 else telling_line(text)
        return InputError(f"The {self.name} failed: {cause}\nIts log is {self.log}.")


def telling_line(log: str) -> str:
    """The last exception in a log that does not merely report another process's end."""
    log = _COLOUR.sub("", log)
    exceptions = [line for line in _EXCEPTION.findall(log) if not _ECHOES.search(line)]
    lines = _SIGNAL.findall(log) or exceptions or log.strip().splitlines() or ["it ended without a word"]
    return lines[-1].removeprefix("paritycheck.errors.InputError: ")[:1000]


def common_environment(recipe: Recipe, threads: int) -> dict[str, str]:
    variables = {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        # MKL's fp32 results otherwise depend on memory alignment, and the engine maps its weights from the file.
        "MKL_CBWR": "COMPATIBLE",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        # sglang compiles its LoRA layers, which is slow and hides their insides.
        "TORCH_COMPILE_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    if recipe.device == "cpu":
        variables |= {"CUDA_VISIBLE_DEVICES": "", "SGLANG_DIFFUSION_PLATFORM_OVERRIDE": "cpu"}
    return variables


@contextmanager
def child(name: str, module: str, variables: Callable[[Path], Mapping[str, str]], logs: Path) -> Iterator[Child]:
    """Run `python -m module MAILBOX` in a process group of its own, until the block ends."""
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / f"{name}.log"
    # An allow-list meant for the user's own servers would switch off this run's plugins.
    inherited = {key: value for key, value in os.environ.items() if key not in ("SGLANG_PLUGINS", "VLLM_PLUGINS")}
    with (
        tempfile.TemporaryDirectory(prefix=f"paritycheck-{name}-", ignore_cleanup_errors=True) as mailbox,
        log.open("ab") as output,
        subprocess.Popen(
            [sys.executable, "-m", module, mailbox],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=inherited | dict(variables(Path(mailbox))),
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Child(name, process, Path(mailbox), log)
        finally:
            if process.poll() is None:
                _kill_descendants(process.pid)
            # Workers that outlived their parent are still in its group.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _kill_descendants(pid: int) -> None:
    """torchrun gives each rank a session of its own, which a signal to the group would miss."""
    with suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


def end_with_parent(mailbox: Path) -> None:
    """In a child: standard input closes when the run ends in any way, SIGKILL included."""

    def watch() -> None:
        os.read(0, 1)
        _kill_descendants(os.getpid())
        shutil.rmtree(mailbox, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
