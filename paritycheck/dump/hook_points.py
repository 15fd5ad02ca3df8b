"""What a trainer's process knew of its framework's step, and what to say when that step was never recorded."""

import msgspec
from msgspec import Struct

from paritycheck.dump.opened import Folder
from paritycheck.dump.small_files import damaged

# A line of JSON for each time that it changed; the last one counts.
HOOK_POINTS_FILE = "hook-points.jsonl"


class Imported(Struct, frozen=True, kw_only=True):
    framework: str
    # Its step functions, as MODULE:FUNCTION, and those of them that were there to be tapped.
    steps: tuple[str, ...]
    found: tuple[str, ...]


class HookPoints(Struct, frozen=True, kw_only=True):
    imported: tuple[Imported, ...] = ()
    # Functions that were not tapped, and that take a latent and a DiT's output.
    lookalikes: tuple[str, ...] = ()


def hook_points(folder: Folder) -> HookPoints:
    path = folder.path / HOOK_POINTS_FILE
    try:
        # A kill may have cut the last line short.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return msgspec.json.decode(lines[-1], type=HookPoints) if lines else HookPoints()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise damaged(path, str(error)) from None


def lookalike_advice(folder: Folder) -> str:
    """What to do about a tap that did not fire in this process. It has no full stop."""
    if names := hook_points(folder).lookalikes:
        return f"These look like a step: {', '.join(names)}. Give the right one to --tap"
    return "Give the trainer's step to --tap, as MODULE:FUNCTION"


def silent_steps(folders: list[Folder]) -> list[str]:
    """A sentence, with no full stop, for each known framework whose trainer ran and whose step was not recorded."""
    found: dict[str, str] = {}
    for folder in folders:
        with_grad = {event.record.kind for event in folder.events if event.record.grad}
        # A trainer that was stopped in its first pass has not yet reached its step.
        if with_grad != {"call"} or (folder.capped and not any(e.record.kind == "update" for e in folder.events)):
            continue
        for entry in hook_points(folder).imported:
            what = (
                f"its step {' or '.join(entry.found)} was never called with grad"
                if entry.found
                else f"its step was not found at {' or '.join(entry.steps)}"
            )
            sentence = f"{entry.framework}'s trainer ran, and {what}. {lookalike_advice(folder)}"
            found.setdefault(entry.framework, sentence)
    return list(found.values())
