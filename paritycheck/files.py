"""Write a file so that no reader, and no failure, ever leaves a part of it."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def write_whole(path: Path, content: bytes | Iterable[bytes | memoryview], *, quick: bool = False) -> None:
    """Put the file in place by a rename, and sync it. A link to it and its mode stay, and an error leaves it unchanged.

    `quick` is for a running model, which has its folder to itself and must not wait for the disk: it only renames.
    """
    target = path if quick else Path(os.path.realpath(path))
    partial = target.with_name(f"{target.name}.partial" if quick else f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if not quick:
                file.flush()
                os.fsync(file.fileno())
                # The file may be new, and some network file systems have no modes to set.
                with contextlib.suppress(OSError):
                    shutil.copymode(target, partial)
        os.replace(partial, target)
    except BaseException:
        # On a full disk, this gives the space back.
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
