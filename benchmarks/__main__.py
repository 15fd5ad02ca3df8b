"""Print the tables of docs/benchmarks.md.

This process imports little, since a child's peak memory starts from its parent's.
"""

import argparse
import compileall
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import capture, loss, real_size, replay

PYTHON = sys.executable
ROOT = Path(__file__).parents[1]
OURS = [PYTHON, str(ROOT / "cli.py")]
FORMATS = {"dump": "our dumps", "plain": "safetensors"}
# Rows, sites, kilobytes a tensor, and whether 1% of each is one ULP off.
Size = tuple[int, int, int, bool]
Table = Iterator[Sequence[str]]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(command: Sequence[object], code: int, expected: str = "", repeats: int = 3) -> Cost:
    """The median of some runs. A run that gives the wrong answer does not count as fast."""
    costs = []
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            child = subprocess.Popen([*map(str, command)], stdout=output, stderr=subprocess.STDOUT)
            _, status, usage = os.wait4(child.pid, 0)
            costs.append(Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000))
            child.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            if child.returncode != code or not any(re.search(expected, line) for line in ("", *output)):
                output.seek(0)
                sys.exit(f"{command} exited {child.returncode}, not {code} with {expected!r}:\n{output.read()[-3000:]}")
    return sorted(costs, key=lambda cost: cost.seconds)[repeats // 2]


@contextmanager
def written(kind: str, size: Size) -> Iterator[tuple[Path, Path]]:
    with tempfile.TemporaryDirectory(prefix="paritycheck-") as root:
        print(f"  {kind}: {size[0] * size[1]:,} pairs", file=sys.stderr)
        subprocess.run([PYTHON, "-m", "benchmarks.synthetic", kind, root, *(str(int(n)) for n in size)], check=True)
        # Otherwise the kernel would be writing the files out while they are compared.
        os.sync()
        yield Path(root, "train"), Path(root, "rollout")


def ours(paths: tuple[Path, Path], size: Size, repeats: int = 3) -> Cost:
    pairs, off = size[0] * size[1], size[3]
    return measure(
        [*OURS, "compare", *paths], int(off), f" {pairs} of {pairs} tensors {'differ' if off else 'bit-exact'}", repeats
    )


def sglang(paths: tuple[Path, Path], size: Size) -> Cost:
    """It passes a difference of one ULP."""
    options = ["--baseline-path", paths[1], "--target-path", paths[0], "--report-path", ""]
    command = [PYTHON, "-m", "sglang.srt.debug_utils.comparator", *options]
    return measure(command, 0, rf"(?<!\d){size[0] * size[1]} passed", repeats=1)


def compare_table() -> Table:
    yield "Work", "sglang", "`torch.equal` loop", "Bytes alone", "Our dumps", "safetensors", "A file a tensor", "Target"
    cases: list[tuple[str, Size, int]] = [
        ("2,680 equal pairs of 400 KB", (8, 335, 400, False), 40),
        ("The same, 1% one ULP off", (8, 335, 400, True), 15),
        ("26,800 equal pairs of 4 KB", (80, 335, 4, False), 50),
    ]
    for title, size, target in cases:
        with written("dumper", size) as paths:
            peer = sglang(paths, size).seconds
        with written("dump", size) as paths:
            dump = ours(paths, size)
        with written("plain", size) as paths:
            baseline = [PYTHON, "-m", "benchmarks.baselines"]
            costs = [measure([*baseline, name, *paths], int(size[3])) for name in ("torch", "floor")]
            costs += [dump, ours(paths, size)]
        with written("files", size) as paths:
            costs.append(ours(paths, size))
        yield title, f"{peer:.1f} s", *(f"{c.seconds:.2f} s, {peer / c.seconds:.0f}x" for c in costs), f"{target}x"


def rows_table() -> Table:
    yield "Pair and compare, digests only", "Time", "Peak memory", "Target"
    for rows, off in ((10_000, False), (100_000, False), (100_000, True)):
        with written("digests", size := (rows, 300, 0, off)) as paths:
            cost = ours(paths, size)
        title = "The same, with a cast latent and every site unequal" if off else f"{rows:,} rows of 300 sites"
        target = f"{60 if off else 8} s, 2,000 MB"
        yield title, f"{cost.seconds:.1f} s", f"{cost.megabytes:,.0f} MB", target * (rows == 100_000)


def scale_table() -> Table:
    """CPU time, since the larger runs do not fit the page cache."""

    def row(title: str, small: tuple[float, float], large: tuple[float, float]) -> Sequence[str]:
        costs = (f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in (small, large))
        return title, *costs, *(f"{after / before:.1f}x" for before, after in zip(small, large, strict=True))

    def comparing(kind: str, rows: int) -> tuple[float, float]:
        with written(kind, size := (rows, 335, 400, True)) as paths:
            cost = ours(paths, size, repeats=1)
        return cost.cpu_seconds, cost.megabytes

    def sharing_noise(samples: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(prefix="paritycheck-") as root:
            subprocess.run([PYTHON, "-m", "benchmarks.shared_noise", root, str(samples)], check=True)
            cost = measure([*OURS, "compare", root], 0, f"Covered: {samples} rows", repeats=1)
        return cost.cpu_seconds, cost.megabytes

    yield "Work", "Usual size", "Ten times", "CPU time", "Peak memory"
    if shutil.disk_usage(tempfile.gettempdir()).free < 25e9:
        sys.exit("The part `scale` needs 25 GB free. Point TMPDIR at a larger disk, or name the other parts.")
    for kind, title in FORMATS.items():
        yield row(f"Compare 2,680 pairs (2 GB), 1% off, {title}", comparing(kind, 8), comparing(kind, 80))
    yield row("Compare 2,000 tapped samples that share prompt and noise", sharing_noise(2000), sharing_noise(20_000))
    costs = (capture.in_new_process(capture.keep_all_values, calls) for calls in (6, 60))
    yield row("Capture 6 calls (0.4 GB) with `--values all`", *costs)


def capture_table() -> Table:
    yield "Forward, against a plain one", *(f"{tokens:,} image tokens" for tokens in capture.IMAGE_TOKENS), "Target"
    for case, ratios in capture.in_new_process(capture.ratios).items():
        yield case.title, *(f"{ratio:.2f}x" for ratio in ratios), case.target


def short_table() -> Table:
    yield f"{capture.SHORT_CALLS} calls, against plain ones", "CPU time", "Target"
    for title, ratio, target in capture.in_new_process(capture.short_runs):
        yield title, f"{ratio:.3f}x", target


def start_table() -> Table:
    yield "Start-up", "Time", "Target"
    seconds = statistics.median(measure([*OURS, "--help"], 0, "compare").seconds for _ in range(3))
    yield "`paritycheck --help`", f"{seconds:.2f} s", "0.6 s"


PARTS: dict[str, Callable[[], Table]] = {
    "compare": compare_table,
    "rows": rows_table,
    "scale": scale_table,
    "capture": capture_table,
    "short": short_table,
    "loss": loss.loss_table,
    "start": start_table,
    "replay": replay.table,
    "size": lambda: iter(capture.in_new_process(real_size.rows)),
}


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    processor = model[1] if model else platform.machine()
    return f"Measured on {processor}, {os.cpu_count()} cores, {memory:.0f} GB, Python {platform.python_version()}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print docs/benchmarks.md's tables.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(PARTS)}")
    # As an install would, even where PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(ROOT / "paritycheck", quiet=2)
    print(hardware())
    for part in parts:
        header, *rows = PARTS[part]()
        lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
        print("", lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", flush=True)


if __name__ == "__main__":
    main()
