"""Which engine made a call, and which processes ran an engine whose DiT was never seen."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paritycheck.dump.opened import Dump, Folder
    from paritycheck.dump.schema import Layout

SGLANG, VLLM_OMNI = "sglang", "vllm-omni"
# The names of the engines that a process started a worker of, one a line.
ENGINES_FILE = "engines.txt"
# The key of Layout.flags that names the engine.
ENGINE_FLAG = "engine"
_UNSEEN = {
    SGLANG: "CUDA graphs are off (--enable-breakable-cuda-graph false)",
    VLLM_OMNI: 'no cache has replaced its forward (cache_backend="none")',
}


def engine_of(layout: Layout) -> str | None:
    return str(layout.flags[ENGINE_FLAG]) if ENGINE_FLAG in layout.flags else None


def engines_started(folder: Folder) -> list[str]:
    path = folder.path / ENGINES_FILE
    return path.read_text(encoding="utf-8", errors="replace").split() if path.is_file() else []


def silent_engines(dump: Dump) -> list[str]:
    """A sentence for each engine that ran in processes where no call of a DiT was captured."""
    silent: dict[str, list[int]] = {}
    for folder in dump.folders:
        if not any(event.record.kind == "call" for event in folder.events):
            for engine in engines_started(folder):
                silent.setdefault(engine, []).append(folder.process.pid)
    return [
        f"{engine} ran in process {', '.join(map(str, sorted(pids)))}, and no call of a DiT was captured there. "
        f"Check that it served a request and that {_UNSEEN.get(engine, 'its forward runs')}. If its DiT is of a "
        "class that paritycheck does not know, name it with --model CLASS, beside the trainer's"
        for engine, pids in silent.items()
    ]
