"""The environment variable that turns capture on, and what a process can still do when its capture fails."""

import os

VARIABLE = "PARITYCHECK_CAPTURE"


def abandon(reason: str, settings: str) -> None:
    """Mark the whole dump incomplete, for a process that has no folder of its own to say so in."""
    import contextlib
    import json
    from pathlib import Path

    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        root = Path(json.loads(settings)["out"])
        for marker in root.glob("run-*.ok"):
            # Writing to the marker needs no right to the folder, and renaming it needs no free space.
            with contextlib.suppress(OSError), marker.open("a", encoding="utf-8") as file:
                file.write(f"process {os.getpid()} could not be captured ({reason})\n")
            marker.rename(marker.with_suffix(".incomplete"))
        (root / f"run-{os.getpid()}.incomplete").write_text(reason + "\n", encoding="utf-8")
    warn(f"process {os.getpid()} runs without capture ({reason})")


def warn(text: str) -> None:
    import contextlib

    # stderr may be closed, or be a file on the disk that has just filled.
    with contextlib.suppress(OSError):
        os.write(2, f"paritycheck: {text}\n".encode(errors="replace"))
