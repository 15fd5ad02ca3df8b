"""What `--accept rounding` costs at SD3.5-medium's width: python -m benchmarks.replay [BLOCKS]..."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.real_width import DUAL_BLOCKS, PARITYCHECK

# A picture of 512 pixels a side has 1,024 image tokens.
LATENT, TEXT_TOKENS = 64, 154
BLOCKS = (2, 8, 24)


def _linear(split_bias: bool) -> Any:
    """bf16 products with fp32 sums. Most CPUs have no quick bf16 kernel, and this only prepares the dump."""
    import torch

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        product = x.float() @ weight.float().T
        return product.bfloat16() + bias if split_bias else (product + bias).bfloat16()

    return torch.no_grad()(linear)


def _capture(out: Path, blocks: int) -> None:
    """One row on each side. The engine adds each bias in a step of its own."""
    import torch
    from diffusers import SD3Transformer2DModel

    import paritycheck

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    sizes = {"num_attention_heads": 24, "attention_head_dim": 64, "caption_projection_dim": 1536}
    dual = tuple(range(min(DUAL_BLOCKS, blocks - 1)))
    dit = SD3Transformer2DModel(LATENT, num_layers=blocks, qk_norm="rms_norm", dual_attention_layers=dual, **sizes)
    shapes = {
        "hidden_states": (16, LATENT, LATENT),
        "encoder_hidden_states": (TEXT_TOKENS, 4096),
        "pooled_projections": (2048,),
    }
    inputs = {name: torch.randn(1, *shape) for name, shape in shapes.items()}
    for side in ("rollout", "train"):
        torch.nn.functional.linear = _linear(split_bias=side == "rollout")
        paritycheck.attach(dit, out / side, side=side, values="sample", budget=64 << 30)
        with torch.set_grad_enabled(side == "train"):
            # Only the last layer's output needs grad for the call to be a trainer's, and no graph is kept.
            dit.requires_grad_(False).proj_out.register_forward_hook(
                lambda _, args, y: y.requires_grad_(torch.is_grad_enabled())
            )
            dit(**inputs, timestep=torch.tensor([700.0], dtype=torch.float32))
        paritycheck.detach()


def _row(blocks: int) -> str:
    with tempfile.TemporaryDirectory(prefix="paritycheck-") as folder:
        out = Path(folder)
        capture = multiprocessing.get_context("spawn").Process(target=_capture, args=(out, blocks))
        capture.start()
        capture.join()
        size = sum(file.stat().st_size for file in (out / "train").rglob("*") if file.is_file())
        command = [*PARITYCHECK, "compare", f"{out}/rollout", f"{out}/train", "--accept", "rounding"]
        start = time.perf_counter()
        child = subprocess.Popen([*command, "--json", f"{out}/report.json"], stdout=subprocess.DEVNULL)
        usage = os.wait4(child.pid, 0)[2]
        elapsed, report = time.perf_counter() - start, json.loads((out / "report.json").read_text())
    return (
        f"| {blocks} | {report['verdict']} | {size / 1e9:.2f} GB | {usage.ru_utime + usage.ru_stime:.0f} s "
        f"| {elapsed:.0f} s | {usage.ru_maxrss * 1024 / 1e9:.2f} GB |"
    )


def main(depths: list[int]) -> None:
    print("| Blocks | Verdict | Dump, each side | CPU time | Elapsed | Peak memory |\n|---|---|---|---|---|---|")
    for blocks in depths:
        print(_row(blocks), flush=True)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [*BLOCKS])
