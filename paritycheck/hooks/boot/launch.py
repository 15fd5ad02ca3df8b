"""Make a dump's folder, and the environment that turns capture on in a child process."""

import os
import time
from pathlib import Path

from paritycheck.dump.schema import WHOLE
from paritycheck.errors import InputError
from paritycheck.hooks.boot.settings import Settings, encode
from paritycheck.hooks.boot.variable import VARIABLE

SITE = Path(__file__).resolve().parent / "site"


def prepare(out: Path | None) -> Path:
    """Make a new dump's folder, under dumps/ by default, and return its absolute path."""
    path = (out or Path("dumps", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise InputError(f"{path}: the folder is not empty, and a dump is never written over. Give a new --out.")
        leave_marker(path)
    except OSError as error:
        raise InputError(f"{path}: cannot make a dump here ({error.strerror}). Give another --out.") from None
    return path


def leave_marker(folder: Path) -> None:
    """A process that cannot make its own folder, perhaps since it runs as another user, says so in this file."""
    marker = folder / f"run-{os.urandom(4).hex()}{WHOLE}"
    marker.touch()
    marker.chmod(0o666)


def environment(settings: Settings) -> dict[str, str]:
    """The variables to add to a child's environment."""
    # An empty entry is the working folder, but an empty variable is no entry at all.
    given = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in given.split(os.pathsep) if given and entry != str(SITE)]
    return {VARIABLE: encode(settings), "PYTHONPATH": os.pathsep.join([str(SITE), *others])}
