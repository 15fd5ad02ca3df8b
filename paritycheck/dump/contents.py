"""Find what a dump's folder holds. Dumps merge by being copied or linked into one folder, at any depth."""

import os
import re
from collections.abc import Container
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from paritycheck.dump import schema

RECORD_NAME = re.compile(r"\d{8,}\.safetensors")
_FILES = (".safetensors", ".pt", ".npy", ".log")


@dataclass
class Contents:
    process_folders: list[Path] = field(default_factory=list)
    # The run-* files, in which a process that has no folder says why.
    markers: list[Path] = field(default_factory=list)
    endings: list[Path] = field(default_factory=list)
    rosters: list[Path] = field(default_factory=list)
    # The lists of folders that `--keep` has deleted.
    dropped: list[Path] = field(default_factory=list)
    # Places that may hold a part of the run, and cannot be read.
    unreadable: list[str] = field(default_factory=list)

    @property
    def is_dump(self) -> bool:
        return bool(self.process_folders or self.markers)


def contents_of(root: Path, skip: Container[str] = ()) -> Contents:
    found, visited = Contents(), set()

    def refused(error: OSError) -> None:
        # `watch` may have dropped a folder since its parent was listed.
        if not isinstance(error, FileNotFoundError):
            found.unreadable.append(f"{error.filename}: it cannot be listed ({error.strerror})")

    for parent, children, files in os.walk(root, onerror=refused, followlinks=True):
        folder, real = Path(parent), os.path.realpath(parent)
        wanted = (name for name in children if not name.endswith(schema.DROPPING))
        children[:] = sorted(name for name in wanted if os.path.join(parent, name) not in skip)
        if real in visited or schema.PROCESS_FILE in files:
            children.clear()
        if real in visited:
            continue
        visited.add(real)
        if schema.PROCESS_FILE in files:
            found.process_folders.append(folder)
            continue
        if any(map(RECORD_NAME.fullmatch, files)):
            found.unreadable.append(f"{folder}: it has records, and no {schema.PROCESS_FILE}")
        for name in sorted(files):
            if name.startswith("run-") and name.endswith((schema.WHOLE, schema.INCOMPLETE)):
                found.markers.append(folder / name)
            elif name == schema.DROPPED_FILE:
                found.dropped.append(folder / name)
            elif fnmatchcase(name, schema.ENDINGS):
                found.endings.append(folder / name)
            elif fnmatchcase(name, schema.ROSTERS):
                found.rosters.append(folder / name)
            # A link to a folder that is gone is listed as a file. Tensor files are many, and are not tried.
            elif not name.endswith(_FILES) and not os.path.exists(os.path.join(parent, name)):
                found.unreadable.append(f"{folder / name}: the link leads nowhere")
    return found


def is_dump(path: Path) -> bool:
    return contents_of(path).is_dump
