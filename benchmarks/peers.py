"""What each tool says of the same six runs: python -m benchmarks.peers [TOOL]...

The tools are paritycheck, sglang and msprobe. The last is not among this project's dependencies.
"""

import contextlib
import csv
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import SD3Transformer2DModel
from diffusers.models.attention_processor import JointAttnProcessor2_0

import paritycheck

SIGMAS = (0.9131, 0.8577, 0.7902, 0.7138)
SAMPLES = 4
# Each is entered once for a side, and gives the context for each call of the model.
Recorder = Callable[[Any, Path], Iterator[Callable[[], contextlib.AbstractContextManager[Any]]]]


@dataclass(frozen=True)
class Run:
    title: str
    shuffled: bool = False
    other_attention: bool = False
    rounded_timestep: bool = False
    gain: float = 1.0


RUNS = (
    Run("Healthy"),
    Run("Healthy, and the trainer shuffles its samples", shuffled=True),
    Run("Healthy, and the engine's attention rounds differently", other_attention=True),
    Run("The trainer rounds the timestep to bf16", rounded_timestep=True),
    Run("One feed-forward layer is 1% off", gain=1.01),
    Run("The same, behind the other attention", other_attention=True, gain=1.01),
)


class _WideAttention(JointAttnProcessor2_0):
    """Attention by torch's plain kernel, which works in fp32 and rounds once."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return super().__call__(*args, **kwargs)


def _model(run: Run, side: str) -> Any:
    torch.manual_seed(0)
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 64, "pooled_projection_dim": 32}
    dit = SD3Transformer2DModel(sample_size=12, num_layers=3, attention_head_dim=16, num_attention_heads=4, **sizes)
    if side == "rollout" and run.other_attention:
        dit.set_attn_processor(_WideAttention())
    if side == "rollout" and run.gain != 1:
        layer = dit.transformer_blocks[1].ff
        layer.forward = lambda x: type(layer).forward(layer, x) * run.gain
    return dit.bfloat16()


def _side(run: Run, side: str, recorder: Recorder, root: Path) -> None:
    torch.set_num_threads(1)
    dit, training = _model(run, side), side == "train"
    text, pooled = torch.randn(SAMPLES, 8, 32).bfloat16(), torch.randn(SAMPLES, 32).bfloat16()
    latents = torch.load(root / "latents.pt") if training else [torch.randn(SAMPLES, 16, 12, 12).bfloat16()]
    order = torch.arange(SAMPLES).roll(int(training and run.shuffled))
    with contextlib.contextmanager(recorder)(dit, root / side) as each_call, torch.set_grad_enabled(training):
        for step, sigma in enumerate(SIGMAS[:-1]):
            timestep = torch.full((SAMPLES,), 1000 * sigma)
            timestep = timestep.bfloat16().float() if training and run.rounded_timestep else timestep
            with each_call():
                velocity = dit(latents[step][order], text[order], pooled[order], timestep, return_dict=False)[0]
            if not training:
                latents.append(latents[step] + (SIGMAS[step + 1] - sigma) * velocity + 0.3 * torch.randn_like(velocity))
    torch.save(latents, root / "latents.pt")


def _record_ours(dit: Any, folder: Path) -> Iterator[Any]:
    paritycheck.attach(dit, folder, side="train" if folder.name == "train" else "rollout", values="all")
    yield contextlib.nullcontext
    paritycheck.detach()


def _record_sglang(dit: Any, folder: Path) -> Iterator[Any]:
    from sglang.srt.debug_utils.dumper import DumperConfig, _Dumper

    options = {"dir": str(folder), "exp_name": "run", "non_intrusive_mode": "all", "enable_output_console": False}
    dumper = _Dumper(config=DumperConfig(enable=True, **options))
    dumper.register_non_intrusive_dumper(dit)

    @contextlib.contextmanager
    def each_call() -> Iterator[None]:
        yield
        dumper.step()

    yield each_call


def _record_msprobe(dit: Any, folder: Path) -> Iterator[Any]:
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=str(folder))
    debugger.start(model=dit)
    yield contextlib.nullcontext
    debugger.stop()


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=False)


def _judge_ours(root: Path) -> str:
    result = paritycheck.compare(root / "rollout", root / "train", accept="rounding")
    first = [
        f"{finding.title or finding.cause} at {finding.site}" for finding in result.findings if not finding.accepted
    ][:1]
    return "; ".join([result.verdict, *first])


def _judge_sglang(root: Path) -> str:
    paths = "--baseline-path", root / "rollout/run", "--target-path", root / "train/run"
    done = _run("-m", "sglang.srt.debug_utils.comparator", *paths, "--output-format", "json", "--report-path", "")
    records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    compared = [record for record in records if record.get("diff")]
    return _tally(done.returncode, len(compared), [one["name"] for one in compared if not one["diff"]["passed"]])


def _judge_msprobe(root: Path) -> str:
    ((train,), (rollout,)) = ((root / side).rglob("dump.json") for side in ("train", "rollout"))
    done = _run("-m", "msprobe.msprobe", "compare", "-tp", train, "-gp", rollout, "-o", root / "report")
    (table,) = (root / "report").glob("*.csv")
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    # It calls it an error that the trainer alone has gradients. That is left out here.
    flagged = [row for row in rows if any("Required_Grad" not in why for why in json.loads(row["Err_message"]))]
    return _tally(done.returncode, len(rows), [row["NPU Name"] for row in flagged])


def _tally(code: int, compared: int, flagged: list[str]) -> str:
    if not compared:
        sys.exit("A tool compared nothing.")
    return f"exit {code}; {len(flagged)} of {compared} flagged" + "".join(f", first {name}" for name in flagged[:1])


TOOLS: dict[str, tuple[Recorder, Callable[[Path], str]]] = {
    "paritycheck": (_record_ours, _judge_ours),
    "sglang": (_record_sglang, _judge_sglang),
    "msprobe": (_record_msprobe, _judge_msprobe),
}


def _outcome(run: Run, tool: str) -> str:
    recorder, judge = TOOLS[tool]
    with tempfile.TemporaryDirectory(prefix="paritycheck-") as scratch:
        for side in ("rollout", "train"):
            # A recorder belongs to its process.
            child = multiprocessing.get_context("fork").Process(target=_side, args=(run, side, recorder, Path(scratch)))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"{tool} could not record the {side} side.")
        return judge(Path(scratch))


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [f"{run.title} | {tool} | {_outcome(run, tool)}" for tool in sys.argv[1:] or TOOLS for run in RUNS]
    print(*lines, sep="\n")
