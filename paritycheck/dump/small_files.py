"""Read a dump's small files, and say which one is damaged."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from paritycheck.dump.schema import MAX_JSON_BYTES
from paritycheck.errors import InputError

T = TypeVar("T")
_AGAIN = "Copy the dump again, or capture a new one."


def damaged(path: Path | str, cause: str) -> InputError:
    return InputError(f"{path}: damaged: {cause}. {_AGAIN}")


def decode(path: Path, text: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, str(error)) from None


def read_small(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_JSON_BYTES) + 1)
    except OSError as error:
        raise damaged(path, error.strerror or "unreadable") from None
    if len(data) > MAX_JSON_BYTES:
        raise damaged(path, f"larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    return data


def read_lines(path: Path) -> list[str]:
    return read_small(path).decode(errors="replace").splitlines() if path.exists() else []
