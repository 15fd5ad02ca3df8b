"""What `--accept rounding` costs at SD3.5-medium's width: python -m benchmarks.replay [BLOCKS]..."""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.capture import in_new_process
from benchmarks.real_width import DUAL_BLOCKS

# A picture of 512 pixels a side has 1,024 image tokens.
LATENT, TEXT_TOKENS = 64, 154
BLOCKS = (2, 6, 12)


def _linear(split_bias: bool) -> Any:
    """bf16 products with fp32 sums. Most CPUs have no quick bf16 kernel, and this only prepares the dump."""
    import torch

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        product = x.float() @ weight.float().T
        return product.bfloat16() + bias if split_bias else (product + bias).bfloat16()

    return torch.no_grad()(linear)


def _capture(out: Path, blocks: int) -> float:
    """One row on each side; the engine adds each bias in a step of its own. Returns a plain fp32 forward's seconds."""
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
    dit.save_pretrained(out / "checkpoint")
    dit.register_to_config(_name_or_path=str(out / "checkpoint"))
    timestep, linear = torch.tensor([700.0], dtype=torch.float32), torch.nn.functional.linear
    for side in ("rollout", "train"):
        torch.nn.functional.linear = _linear(split_bias=side == "rollout")
        paritycheck.attach(dit, out / side, side=side)
        with torch.set_grad_enabled(side == "train"):
            # Only the last layer's output needs grad for the call to be a trainer's, and no graph is kept.
            dit.requires_grad_(False).proj_out.register_forward_hook(
                lambda _, args, y: y.requires_grad_(torch.is_grad_enabled())
            )
            dit(**inputs, timestep=timestep)
        paritycheck.detach()
    torch.nn.functional.linear, wide = linear, {name: one.float() for name, one in inputs.items()}
    dit.float()
    start = time.process_time()
    with torch.no_grad():
        dit(**wide, timestep=timestep)
    return time.process_time() - start


def _compare(out: Path) -> tuple[str, float, float]:
    """The verdict, the CPU seconds once torch and diffusers are imported, and the peak gigabytes."""
    from diffusers import SD3Transformer2DModel  # noqa: F401

    from paritycheck.api.compare import compare

    start = time.process_time()
    verdict = compare(out / "rollout", out / "train", accept="rounding", device="cpu").verdict
    return verdict, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def table(depths: Sequence[int] = BLOCKS) -> Iterator[tuple[str, ...]]:
    yield "Blocks", "Verdict", "Dump, each side", "CPU time", "Against a plain fp32 forward", "Peak memory"
    for blocks in depths:
        with tempfile.TemporaryDirectory(prefix="paritycheck-") as folder:
            plain = in_new_process(_capture, Path(folder), blocks)
            size = sum(file.stat().st_size for file in Path(folder, "train").rglob("*") if file.is_file())
            verdict, seconds, peak = in_new_process(_compare, Path(folder))
        yield (
            str(blocks),
            verdict,
            f"{size / 1e6:.0f} MB",
            f"{seconds:.0f} s",
            f"{seconds / plain:.1f}x",
            f"{peak:.1f} GB",
        )


if __name__ == "__main__":
    for cells in table([*map(int, sys.argv[1:])] or BLOCKS):
        print(f"| {' | '.join(cells)} |", flush=True)
