"""What capture adds to a forward, beside sglang's dumper: `python -m benchmarks.capture`."""

import contextlib
import copy
import itertools
import multiprocessing
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROUNDS = 15
TEXT_TOKENS = 154


def _dit() -> Any:
    from diffusers import SD3Transformer2DModel

    return SD3Transformer2DModel(
        sample_size=32,
        num_layers=6,
        attention_head_dim=64,
        num_attention_heads=4,
        joint_attention_dim=256,
        caption_projection_dim=256,
        pooled_projection_dim=256,
        pos_embed_max_size=32,
        qk_norm="rms_norm",
    ).eval()


def _seconds(dit: Any, image_tokens: int) -> float:
    """One forward. The inputs are new each time, so that no value is skipped as already stored."""
    import torch

    side = 2 * round(image_tokens**0.5)
    inputs = (
        torch.randn(1, 16, side, side),
        torch.randn(1, TEXT_TOKENS, 256),
        torch.randn(1, 256),
        torch.rand(1) * 1000,
    )
    start = time.perf_counter()
    dit(*inputs)
    return time.perf_counter() - start


def _ratio(plain: Any, watched: Any, image_tokens: int) -> float:
    """The two take turns, so that both meet the same noise. The first rounds read the weights and warm the caches."""
    ratios = [_seconds(watched, image_tokens) / _seconds(plain, image_tokens) for _ in range(ROUNDS + 3)]
    return statistics.median(ratios[3:])


@contextlib.contextmanager
def _ours(dit: Any, folder: Path, values: Any) -> Iterator[None]:
    from paritycheck.dump._reader import open_dump
    from paritycheck.hooks import _state
    from paritycheck.hooks._attach import attach

    attach(dit, folder, values=values)
    yield
    _state.end()
    dump = open_dump(folder)
    if dump.gaps or len(dump.folders[0].events) != ROUNDS + 3 or dump.folders[0].notes:
        raise RuntimeError(f"the capture that was timed is not whole: {dump.gaps or dump.folders[0].notes}")


@contextlib.contextmanager
def _sglang(dit: Any, folder: Path) -> Iterator[None]:
    from sglang.srt.debug_utils.dumper import DumperConfig, _Dumper

    options = {"dir": str(folder), "exp_name": "run", "non_intrusive_mode": "all", "enable_output_console": False}
    _Dumper(config=DumperConfig(enable=True, **options)).register_non_intrusive_dumper(dit)
    yield
    if not any(folder.rglob("*.pt")):
        raise RuntimeError("sglang's dumper wrote nothing")


def _measure_here() -> dict[str, float]:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    plain = _dit()
    cases: dict[str, tuple[Callable[[Any, Path], Any], Callable[[], Any]]] = {
        "default capture": (lambda dit, folder: _ours(dit, folder, "boundary"), torch.no_grad),
        "default capture, inference mode": (lambda dit, folder: _ours(dit, folder, "boundary"), torch.inference_mode),
        "--values all": (lambda dit, folder: _ours(dit, folder, "all"), torch.no_grad),
        "sglang's dumper": (_sglang, torch.no_grad),
    }
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        # Images of 256 and of 512 pixels a side.
        for tokens, (name, (watching, mode)) in itertools.product((256, 1024), cases.items()):
            watched, folder = copy.deepcopy(plain), Path(scratch, "dump")
            with watching(watched, folder), mode():
                ratios[f"{name}, {tokens} image tokens"] = _ratio(plain, watched, tokens)
            shutil.rmtree(folder)
    return ratios


def measure() -> dict[str, float]:
    """Each way of capturing, as a multiple of a plain forward. It runs in a new process, which capture then hooks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here).result()


if __name__ == "__main__":
    for case, ratio in measure().items():
        print(f"{case:52} {ratio:.2f} times a plain forward")
