"""What capture adds to a forward, beside sglang's dumper."""

import contextlib
import copy
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Clock = Callable[[], float]

TEXT_TOKENS = 154
# Those of images of 256 and of 512 pixels a side.
IMAGE_TOKENS = (256, 1024)
# The first calls read the weights.
WARM_UP = 2
# A short capture, in which reading the weights counts.
SHORT_CALLS, SHORT_TEXT_TOKENS = 25, 77


@dataclass(frozen=True)
class Variant:
    title: str
    recorder: Literal["boundary", "all", "sglang", "hash"]
    target: str = ""
    # At 256 tokens. A small overhead takes many rounds to tell from the noise.
    rounds: int = 120
    inference_mode: bool = False
    threads: int = 1
    # The blocks, and the attention heads of 64 channels.
    size: tuple[int, int] = (6, 4)


VARIANTS = (
    Variant("Default capture", "boundary", "1.10x"),
    Variant("Hooks that only hash each output, and write nothing", "hash"),
    Variant("Default capture, on 2 blocks of SD3.5-medium's width", "boundary", rounds=60, size=(2, 24)),
    Variant("`--values all`", "all", "2x", rounds=40),
    Variant("sglang's dumper", "sglang", rounds=15),
    Variant("Default capture, in inference mode", "boundary", rounds=60, inference_mode=True),
    Variant("Default capture, on two threads", "boundary", rounds=60, threads=2),
)


def _dit(blocks: int = 6, heads: int = 4) -> Any:
    from diffusers import SD3Transformer2DModel

    return SD3Transformer2DModel(
        sample_size=32,
        num_layers=blocks,
        attention_head_dim=64,
        num_attention_heads=heads,
        joint_attention_dim=256,
        caption_projection_dim=64 * heads,
        pooled_projection_dim=256,
        pos_embed_max_size=32,
        qk_norm="rms_norm",
    ).eval()


def _seconds(dit: Any, image_tokens: int, text_tokens: int = TEXT_TOKENS, clock: Clock | None = None) -> float:
    """One forward. The inputs are new each time, so that no value is skipped as already stored."""
    import torch

    side = 2 * round(image_tokens**0.5)
    inputs = (
        torch.randn(1, 16, side, side),
        torch.randn(1, text_tokens, 256),
        torch.randn(1, 256),
        torch.rand(1) * 1000,
    )
    clock = clock or time.perf_counter
    start = clock()
    dit(*inputs)
    return clock() - start


@contextlib.contextmanager
def _ours(dit: Any, folder: Path, values: Any, calls: int) -> Iterator[None]:
    from paritycheck.dump.reader import open_dump
    from paritycheck.hooks.attach import attach, detach

    attach(dit, folder, values=values, budget=64 << 30)
    yield
    detach()
    dump = open_dump(folder)
    if dump.gaps or len(dump.folders[0].events) != calls or dump.folders[0].notes:
        raise RuntimeError(f"the capture that was timed is not whole: {dump.gaps or dump.folders[0].notes}")


@contextlib.contextmanager
def _sglang(dit: Any, folder: Path) -> Iterator[None]:
    from sglang.srt.debug_utils.dumper import DumperConfig, _Dumper

    options = {"dir": str(folder), "exp_name": "run", "non_intrusive_mode": "all", "enable_output_console": False}
    _Dumper(config=DumperConfig(enable=True, **options)).register_non_intrusive_dumper(dit)
    yield
    if not any(folder.rglob("*.pt")):
        raise RuntimeError("sglang's dumper wrote nothing")


@contextlib.contextmanager
def _hashing(dit: Any) -> Iterator[None]:
    """Hash each module's output, even one that a child has returned too. No argument and no weight is read."""
    import torch
    from xxhash import xxh3_64_intdigest

    digests = []

    def hook(module: Any, args: Any, result: Any) -> None:
        for tensor in result if type(result) is tuple else (result,):
            if type(tensor) is torch.Tensor and not (args and tensor is args[0]):
                digests.append(xxh3_64_intdigest(tensor.contiguous().numpy().data))

    for module in dit.modules():
        module.register_forward_hook(hook)
    yield
    if not digests:
        raise RuntimeError("the hooks hashed nothing")


def _recorder(case: Variant, dit: Any, folder: Path, calls: int) -> contextlib.AbstractContextManager[None]:
    if case.recorder == "hash":
        return _hashing(dit)
    return _sglang(dit, folder) if case.recorder == "sglang" else _ours(dit, folder, case.recorder, calls)


def _ratio(case: Variant, tokens: int) -> float:
    """The two models take turns, so that both meet the same noise."""
    import torch

    torch.set_num_threads(case.threads)
    plain = _dit(*case.size)
    watched, calls = copy.deepcopy(plain), WARM_UP + max(5, case.rounds * IMAGE_TOKENS[0] // tokens)
    with (
        tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch,
        _recorder(case, watched, Path(scratch, "dump"), calls),
        torch.inference_mode() if case.inference_mode else torch.no_grad(),
    ):
        ratios = [_seconds(watched, tokens) / _seconds(plain, tokens) for _ in range(calls)]
    return statistics.median(ratios[WARM_UP:])


def ratios() -> dict[Variant, list[float]]:
    """Each case as a multiple of a plain forward, at each number of tokens."""
    return {case: [_ratio(case, tokens) for tokens in IMAGE_TOKENS] for case in VARIANTS}


def _short_run(plain: Any, values: str) -> float:
    watched = copy.deepcopy(plain)
    with (
        tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch,
        _ours(watched, Path(scratch, "dump"), values, SHORT_CALLS),
    ):
        turns = [watched, plain] * SHORT_CALLS
        seconds = [_seconds(dit, IMAGE_TOKENS[0], SHORT_TEXT_TOKENS, time.process_time) for dit in turns]
    return sum(seconds[::2]) / sum(seconds[1::2])


def _between_windows(plain: Any) -> float:
    """Far less than a forward's noise, so it is timed directly: the whole call, less the forward within it."""
    from paritycheck.hooks.attach import attach, detach

    inner: list[float] = []

    class Timed(type(plain)):  # type: ignore[misc]
        def forward(self, hidden_states: Any, *args: Any) -> Any:
            start = time.thread_time()
            result = super().forward(hidden_states, *args)
            inner.append(time.thread_time() - start)
            return result

    watched = copy.deepcopy(plain)
    watched.__class__ = Timed

    def overhead() -> float:
        outer = [_seconds(watched, IMAGE_TOKENS[0], SHORT_TEXT_TOKENS, time.thread_time) for _ in range(SHORT_CALLS)]
        return statistics.median(a / b for a, b in zip(outer, inner[-SHORT_CALLS:], strict=True))

    without = overhead()
    with tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch:
        attach(watched, Path(scratch, "dump"), side="rollout", every=1_000_000)
        # An engine's first three versions of the weights are captured whole.
        for _ in range(4):
            watched.proj_out.bias.add_(1)
            _seconds(watched, IMAGE_TOKENS[0])
        share = overhead() - without
        detach()
    return 1 + share


def short_runs() -> list[tuple[str, float, str]]:
    """A title, a multiple of plain forwards' CPU time, and its target."""
    import torch

    torch.set_num_threads(1)
    plain = _dit()
    with torch.no_grad():
        _seconds(plain, IMAGE_TOKENS[0], SHORT_TEXT_TOKENS)
        return [
            ("Default capture", min(_short_run(plain, "boundary") for _ in range(3)), "1.10x"),
            ("`--values all`", min(_short_run(plain, "all") for _ in range(3)), "2x"),
            ("Between windows of `--every`", _between_windows(plain), "1.01x"),
        ]


def keep_all_values(calls: int) -> tuple[float, float]:
    """The CPU seconds that these calls take under `--values all`, and the process's peak megabytes."""
    import torch

    torch.set_num_threads(1)
    dit = _dit()
    with (
        tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch,
        _ours(dit, Path(scratch, "dump"), "all", WARM_UP + calls),
        torch.no_grad(),
    ):
        clock = []
        for _ in range(WARM_UP + calls):
            _seconds(dit, IMAGE_TOKENS[0])
            clock.append(time.process_time())
        return clock[-1] - clock[WARM_UP - 1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """torch would add to the memory of every later child."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
