"""What following the loss adds to a training step, on top of capture: `python -m benchmarks.loss`."""

import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.capture import IMAGE_TOKENS, TEXT_TOKENS, WARM_UP, _dit

ROUNDS = 20


@functools.cache
def _trainer(folder: Path, lora: bool, loss: bool) -> Callable[[], None]:
    """An update after each backward pass of one sample. Accumulation and larger batches only thin the cost."""
    import torch
    from peft import LoraConfig, get_peft_model

    from paritycheck import attach

    torch.set_num_threads(1)
    torch.manual_seed(0)
    adapter = LoraConfig(r=32, init_lora_weights="gaussian", target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    dit = get_peft_model(_dit(), adapter) if lora else _dit()
    optimizer = torch.optim.AdamW([weight for weight in dit.parameters() if weight.requires_grad], lr=1e-5)
    attach(dit, folder, side="train", loss=loss)
    side = 2 * round(IMAGE_TOKENS[0] ** 0.5)

    def step() -> None:
        latent, following = torch.randn(2, 1, 16, side, side)
        cond = torch.randn(2, TEXT_TOKENS, 256), torch.randn(2, 256), torch.full((2,), 500.0)
        negative, positive = dit(latent.repeat(2, 1, 1, 1), *cond).sample.chunk(2)
        mean = latent - 0.1 * (negative + 4.5 * (positive - negative))
        log_prob = -((following - mean) ** 2).mean((1, 2, 3))
        ratio = torch.exp(log_prob - log_prob.detach())
        torch.maximum(-ratio, -ratio.clamp(1 - 1e-4, 1 + 1e-4)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _cpu_seconds(folder: Path, lora: bool, loss: bool) -> float:
    step = _trainer(folder, lora, loss)
    start = time.process_time()
    step()
    return time.process_time() - start


def overhead(lora: bool) -> tuple[float, float]:
    """A captured step's CPU seconds, and the multiple of it with the loss followed. Two processes take turns."""
    from paritycheck.dump.loss import read_loss
    from paritycheck.dump.reader import open_dump

    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch,
        ProcessPoolExecutor(1, context) as without,
        ProcessPoolExecutor(1, context) as followed,
    ):
        rounds = [
            (
                without.submit(_cpu_seconds, Path(scratch, "without"), lora, False).result(),
                followed.submit(_cpu_seconds, Path(scratch, "followed"), lora, True).result(),
            )
            for _ in range(WARM_UP + ROUNDS)
        ][WARM_UP:]
        files = read_loss(open_dump(Path(scratch, "followed")).folders[0])
        if not len(files.updates) == sum(len(backward.ratios) for backward in files.backwards) == WARM_UP + ROUNDS:
            raise RuntimeError("the capture that was timed lacks some ratios or updates")
    return statistics.median(plain for plain, _ in rounds), statistics.median(ours / plain for plain, ours in rounds)


def loss_table() -> Iterator[Sequence[str]]:
    yield "A training step under capture", "With `--no-loss`", "By default", "Target"
    for title, lora in (("LoRA of rank 32", True), ("All weights trained", False)):
        seconds, ratio = overhead(lora)
        yield title, f"{seconds:.2f} s", f"{ratio:.3f}x", "1.05x"


if __name__ == "__main__":
    for row in loss_table():
        print(f"| {' | '.join(row)} |", flush=True)
