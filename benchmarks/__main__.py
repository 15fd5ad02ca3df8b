"""Print the tables of docs/benchmarks.md.

Every figure is of a whole process. This one imports little, since a child's peak memory starts from its parent's.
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
        [*OURS, "compare", *paths], int(off), f" {0 if off else pairs} of {pairs} tensors bit-exact", repeats
    )


def sglang(paths: tuple[Path, Path], size: Size) -> Cost:
    """It passes a difference of one ULP."""
    options = ["--baseline-path", paths[1], "--target-path", paths[0], "--report-path", ""]
    command = [PYTHON, "-m", "sglang.srt.debug_utils.comparator", *options]
    return measure(command, 0, rf"(?<!\d){size[0] * size[1]} passed", repeats=1)


def compare_table() -> Table:
    yield "Work", "sglang", "`torch.equal` loop", "Floor", "Our dumps", "safetensors", "A file a tensor", "Target"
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
    for rows in (10_000, 100_000):
        with written("digests", size := (rows, 300, 0, False)) as paths:
            cost = ours(paths, size, repeats=1)
        target = "60 s, 2,000 MB" if rows == 100_000 else ""
        yield f"{rows:,} rows of 300 sites", f"{cost.seconds:.1f} s", f"{cost.megabytes:,.0f} MB", target


def scale_table() -> Table:
    """CPU time, since the larger run does not fit the page cache."""
    yield "400 KB pairs, 1% one ULP off", "2,680 pairs (2 GB)", "26,800 pairs (21 GB)", "CPU time", "Peak memory"
    if shutil.disk_usage(tempfile.gettempdir()).free < 25e9:
        sys.exit("The part `scale` needs 25 GB free. Point TMPDIR at a larger disk, or name the other parts.")
    for kind, title in FORMATS.items():
        costs = []
        for rows in (8, 80):
            with written(kind, size := (rows, 335, 400, True)) as paths:
                costs.append(ours(paths, size, repeats=1))
        small, large = costs
        growth = (f"{large.cpu_seconds / small.cpu_seconds:.1f}x", f"{large.megabytes / small.megabytes:.1f}x")
        yield title, *(f"{cost.cpu_seconds:.1f} s, {cost.megabytes:.0f} MB" for cost in costs), *growth


def capture_table() -> Table:
    from benchmarks import capture

    yield "Forward of a 6-block SD3 of width 256", "Against a plain forward", "Target"
    for case, ratio in capture.measure().items():
        target = "" if "sglang" in case else "2x" if "--values" in case else "1.15x"
        yield case, f"{ratio:.2f}x", target


def start_table() -> Table:
    yield "Start-up", "Time", "Target"
    seconds = statistics.median(measure([*OURS, "--help"], 0, "compare").seconds for _ in range(3))
    yield "`paritycheck --help`", f"{seconds:.2f} s", "0.3 s"


PARTS: dict[str, Callable[[], Table]] = {
    "compare": compare_table,
    "rows": rows_table,
    "scale": scale_table,
    "capture": capture_table,
    "start": start_table,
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
