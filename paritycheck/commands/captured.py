"""What `dump` says about a capture when its run is over."""

import os
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from rich.filesize import decimal

from paritycheck.dump.engines import silent_engines
from paritycheck.dump.hook_points import lookalike_advice, silent_steps
from paritycheck.dump.opened import Dump
from paritycheck.hooks.boot.settings import Settings
from paritycheck.private import shell_line
from paritycheck.run.objective import objective_of
from paritycheck.words import counted, listed

_MAX_LISTED = 12


def size_on_disk(path: Path) -> str:
    size = 0
    for parent, _, names in os.walk(path):
        # `watch` may be dropping this folder.
        with suppress(FileNotFoundError):
            size += sum(os.path.getsize(Path(parent, n)) for n in names if n.endswith((".safetensors", ".json")))
    return decimal(size)


def _unlike_a_dit(name: str) -> tuple[bool, bool]:
    """A process builds dozens of classes, and the list is cut short."""
    module, _, cls = name.rpartition(".")
    is_model = any(word in cls for word in ("Model", "DiT", "Transformer", "Net"))
    is_library = module.startswith(("transformers.", "diffusers.", "sglang.", "vllm.", "vllm_omni.", "peft."))
    return is_library and not is_model, module.startswith("transformers.")


def summary(dump: Dump) -> str:
    kinds = Counter(event.record.kind for folder in dump.folders for event in folder.events)
    processes = len(
        {(each.process.host, each.process.pid, each.process.started) for each in dump.folders if each.events}
    )
    return (
        f"Captured {counted(kinds['call'], 'call')} and {counted(kinds['step'], 'step')} "
        f"from {counted(processes, 'process', 'processes')} in {dump.path} ({size_on_disk(dump.path)})."
    )


def warnings(dump: Dump, capture: Settings) -> list[str]:
    """Gaps, and options that had no effect."""
    events = [event for folder in dump.folders for event in folder.events]
    layouts = {event.record.layout: event.layout for event in events}.values()
    paths = {module.path for layout in layouts for module in layout.modules}
    found = [*dump.gaps, *(f"{text}." for text in silent_engines(dump))]
    if any(folder.capped for folder in dump.folders):
        found.append("the byte budget ended the capture early. Raise --budget, or thin it with --rows.")
    for flag, globs in (("--sites", capture.sites), ("--ops", capture.ops)):
        unmatched = [glob for glob in globs if not any(fnmatchcase(path, glob) for path in paths)]
        found += [f"{flag} {glob} matched no module. `paritycheck show DUMP --all` lists them." for glob in unmatched]
    # An engine has its own step, and the same flags are given to both sides.
    if any(event.record.kind == "call" and event.record.request is None for event in events):
        fired = {layout.model for layout in layouts}
        silent = [tap for tap in capture.taps if tap.replace(":", ".") not in fired]
        advice = max(map(lookalike_advice, dump.folders), key=len)
        found += [f"--tap {tap} recorded nothing: no such function was called. {advice}." for tap in silent]
    # A loss that regresses on latents, as NFT's does, has no step to record.
    if (unseen := silent_steps(dump.folders)) and objective_of(dump.folders) != "regresses":
        found += [f"{sentence}." for sentence in unseen]
    if not any(len(event.digests) for event in events if event.record.kind == "call"):
        found.append(f"--rows {capture.rows} kept no row. Raise it.")
    return found


def nothing_captured(dump: Dump, capture: Settings) -> str:
    lines = [f"nothing was captured in {dump.path}: no DiT was called.", *dump.gaps]
    lines += [f"{text}." for text in silent_engines(dump)]
    if not dump.folders:
        lines.append("No Python process that the command started imported torch.")
        lines.append("For workers that something else starts, such as a running Ray cluster, see `paritycheck env`.")
        return "\n".join(lines)
    lines.append("Processes that imported torch, and the model classes that they built:")
    for folder in sorted(dump.folders, key=lambda folder: not folder.classes)[:_MAX_LISTED]:
        lines.append(f"  pid {folder.process.pid}: {shell_line(folder.process.command)}")
        lines.append(f"    {listed(sorted(folder.classes, key=_unlike_a_dit), _MAX_LISTED) or 'none'}")
        lines += [f"    {note}" for note in folder.notes]
    if len(dump.folders) > _MAX_LISTED:
        lines.append(f"  and {len(dump.folders) - _MAX_LISTED} more processes")
    asked = f"--model {', '.join(capture.models)} matched no class that was called. " if capture.models else ""
    return "\n".join([*lines, f"{asked}If one of these is the DiT, name it with --model CLASS."])
