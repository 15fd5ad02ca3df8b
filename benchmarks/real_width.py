"""Run the paired SD3 recipe at SD3.5-medium's width, with random weights: python -m benchmarks.real_width [BLOCKS]."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PARITYCHECK = [sys.executable, str(Path(__file__).parents[1] / "cli.py")]
# SD3.5-medium has 24 blocks, and a second attention in the first 13.
DUAL_BLOCKS = 13
# As many as fit in 25 GB.
BLOCKS = 20
# glibc would otherwise keep gigabytes of freed weights in each process.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}


def settings(blocks: int) -> dict[str, object]:
    dit = {
        "num_layers": blocks,
        "num_attention_heads": 24,
        "attention_head_dim": 64,
        "caption_projection_dim": 1536,
        "joint_attention_dim": 4096,
        "dual_attention_layers": list(range(min(DUAL_BLOCKS, blocks - 1))),
    }
    rollout = {"prompts": "cube", "steps": 2, "sde_steps": 0, "height": 64, "width": 64, "args.max_sequence_length": 16}
    sections: dict[str, dict] = {"random_dit": dit, "rollout": rollout}
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def held_bytes(root: psutil.Process) -> int:
    """What the processes hold together, leaving out the files that they map."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def main(blocks: int) -> None:
    with tempfile.TemporaryDirectory(prefix="paritycheck-") as folder:
        out = Path(folder, "dump")
        options = [word for key, value in settings(blocks).items() for word in ("--set", f"{key}={value}")]
        start, peak = time.perf_counter(), 0
        run = subprocess.Popen(
            [*PARITYCHECK, "dump", "sd3-fp32", *options, "--out", str(out)], env=os.environ | ALLOCATOR
        )
        while run.poll() is None:
            peak = max(peak, held_bytes(psutil.Process(run.pid)))
            time.sleep(1)
        if run.returncode:
            sys.exit(run.returncode)
        dumped = time.perf_counter()
        report = subprocess.run([*PARITYCHECK, "compare", str(out), "--json", "-"], stdout=subprocess.PIPE, check=False)
        compared, result = time.perf_counter(), json.loads(report.stdout)
        size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    tensors = result["tensors"]
    print("| Blocks | Verdict | `dump` | `compare` | Peak memory | Dump |\n|---|---|---|---|---|---|")
    print(
        f"| {blocks} | {result['verdict']}, {tensors['bit_exact']:,} of {tensors['compared']:,} tensors "
        f"| {dumped - start:.0f} s | {compared - dumped:.1f} s "
        f"| {peak / 1e9:.1f} GB | {size / 1e6:.0f} MB |"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else BLOCKS)
