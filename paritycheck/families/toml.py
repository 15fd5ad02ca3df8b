"""Read the TOML files that users write: families and recipes."""

import difflib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from paritycheck.errors import InputError

MAX_BYTES = 2**20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB. Check that it is the TOML file you mean.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 TOML: {error}. Correct the file.") from error


def unknown_key(source: str, key: str, known: Collection[str]) -> InputError:
    # A key in the wrong table is likelier than a misspelling that happens to be another table's key.
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key[:200], misplaced or known, n=1, cutoff=0)[0]
    return InputError(f"{source}: unknown key {key[:200]!r}. The nearest known key is {nearest!r}.")
