"""What following the loss adds to a training step, on top of capture: `python -m benchmarks.loss`."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.capture import IMAGE_TOKENS, TEXT_TOKENS, _dit, in_new_process

ROUNDS, STEPS = 20, 3


def _trainer(lora: bool, full_loss: bool) -> tuple[Any, Callable[[], None]]:
    """An update after each backward pass of one sample. Accumulation and larger batches only thin the cost.

    `full_loss` gives every observer work: it adds a KL term, a constant, checkpointed blocks and a clip.
    """
    import torch
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(1)
    torch.manual_seed(0)
    adapter = LoraConfig(r=32, init_lora_weights="gaussian", target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    dit = get_peft_model(_dit(), adapter) if lora else _dit()
    weights = [weight for weight in dit.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5)
    if full_loss:
        dit.enable_gradient_checkpointing()
    side = 2 * round(IMAGE_TOKENS[0] ** 0.5)

    def step() -> None:
        latent, following = torch.randn(2, 1, 16, side, side)
        cond = torch.randn(2, TEXT_TOKENS, 256), torch.randn(2, 256), torch.full((2,), 500.0)
        negative, positive = dit(latent.repeat(2, 1, 1, 1), *cond).sample.chunk(2)
        mean = latent - 0.1 * (negative + 4.5 * (positive - negative))
        log_prob = -((following - mean) ** 2).mean((1, 2, 3))
        ratio = torch.exp(log_prob - log_prob.detach())
        loss = torch.maximum(-ratio, -ratio.clamp(1 - 1e-4, 1 + 1e-4)).mean()
        # A stored mean stands for the reference's, whose pass would make the step longer and the share smaller.
        (loss + (mean - following).square().mean() + 0.01 if full_loss else loss).backward()
        if full_loss:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return dit, step


def _cpu_seconds(dit: Any, step: Callable[[], None], loss: bool) -> list[float]:
    """Some steps under a capture of their own."""
    from paritycheck import attach, detach
    from paritycheck.dump.loss import read_loss
    from paritycheck.dump.reader import open_dump

    with tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch:
        folder, clock = attach(dit, Path(scratch, "dump"), side="train", loss=loss), []
        # The first step reads the frozen weights, and is not timed.
        for _ in range(1 + STEPS):
            step()
            clock.append(time.process_time())
        detach()
        files = read_loss(open_dump(folder).folders[0])
        if not len(files.updates) == sum(len(each.ratios) for each in files.backwards) == loss * (1 + STEPS):
            raise RuntimeError("the capture that was timed lacks some ratios or updates")
        if not all(each.accumulation for each in files.updates) or any(b.terms is None for b in files.backwards):
            raise RuntimeError("the capture that was timed did not follow every term and gradient")
    return [end - start for start, end in pairwise(clock)]


def overhead(lora: bool, full_loss: bool) -> tuple[float, float]:
    """A captured step's CPU seconds, and the multiple of it with the loss followed. The two take turns."""
    dit, step = _trainer(lora, full_loss)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(ROUNDS):
        for loss in (False, True)[:: 1 if turn % 2 else -1]:
            seconds[loss] += _cpu_seconds(dit, step, loss)
    ratios = [followed / plain for plain, followed in zip(seconds[False], seconds[True], strict=True)]
    return statistics.median(seconds[False]), statistics.median(ratios)


def loss_table() -> Iterator[Sequence[str]]:
    yield "A training step under capture", "With `--no-loss`", "By default", "Target"
    for title, *options in (
        ("LoRA of rank 32", True, False),
        ("LoRA, with a KL term, checkpointing and a clip", True, True),
        ("All weights trained", False, False),
    ):
        seconds, ratio = in_new_process(overhead, *options)
        yield title, f"{seconds:.2f} s", f"{ratio:.3f}x", "1.05x"


if __name__ == "__main__":
    for row in loss_table():
        print(f"| {' | '.join(row)} |", flush=True)
