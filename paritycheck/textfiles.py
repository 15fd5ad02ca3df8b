"""Read the text files that users write and commit: standards, streams, configs, recipes and families."""

import difflib
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from paritycheck.errors import InputError, too_new

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

MAX_FILE_BYTES = 32 << 20
# A recipe with 1,024 prompts of 240 characters fits. Configs, families and frameworks are far smaller.
MAX_TOML_BYTES = 256 << 10
# The parser's time and memory for each key grow with the square of its parts, and with those of its table's header.
MAX_KEY_PARTS = 32
# A comment or a string, in which a dot means nothing. An open one ends where the parser would give up.
_TOML_TEXT = re.compile(
    r"#.*"
    r'|"""(?:[^\\]|\\[\s\S]?)*?(?:"{3,5}|\Z)'
    r"|'''[\s\S]*?(?:'{3,5}|\Z)"
    r'|"(?:[^"\\\n]|\\.?)*"?'
    r"|'[^'\n]*'?"
)


def read_text(path: Path, limit: int = MAX_FILE_BYTES, if_large: str = "Use a shorter run, or fewer metrics.") -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Check the path, or save the file as UTF-8.") from None
    if len(text) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise InputError(f"{path}: larger than the limit of {size}. {if_large}")
    return text


def parse_json(text: str, where: str, advice: str) -> Any:
    """The standard library's parser, since miles_diffusion writes a bare NaN."""
    return _parse(lambda: json.loads(text, object_pairs_hook=_unique), "JSON", where, advice)


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, MAX_TOML_BYTES, "Check that it is the TOML file you mean."), str(path))


def parse_toml(text: str, where: str) -> dict[str, Any]:
    bare = _TOML_TEXT.sub(lambda found: "\n" * found[0].count("\n"), text)
    for number, line in enumerate(bare.split("\n"), 1):
        # Text that was copied from a page has no-break spaces and curly quotes, which the eye takes for plain ones.
        if odd := next((each for each in line if not each.isascii()), None):
            name = unicodedata.name(odd, f"U+{ord(odd):04X}")
            raise InputError(f"{where}, line {number}: it has a {name} outside a string. Type that line again.")
        if (dots := max(key.count(".") for key in re.split("[=,]", line))) >= MAX_KEY_PARTS:
            raise InputError(
                f"{where}, line {number}: it has {dots} dots in one key, which may have {MAX_KEY_PARTS} parts. "
                "Shorten the key, or put it in quotes."
            )
    return _parse(lambda: tomllib.loads(text), "TOML", where, "Mend that line.")


def refuse_newer(table: Mapping[str, Any], path: Path, newest: int) -> None:
    """Call it before any other check: a newer file's further fields are no mistake of the user's."""
    if isinstance(version := table.get("format"), int) and version > newest:
        raise too_new(path, version, newest)


def unknown_key(source: str, key: str, known: Collection[str]) -> InputError:
    # A key in the wrong table is likelier than a misspelling that happens to be another table's key.
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key[:200], misplaced or known, n=1, cutoff=0)[0]
    return InputError(f"{source}: unknown key {key[:200]!r}. The nearest known key is {nearest!r}.")


def convert(data: object, kind: type[T], path: Path, advice: str) -> T:
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path}: {error}. {advice}") from None


def _parse(parse: Callable[[], T], language: str, where: str, advice: str) -> T:
    try:
        return parse()
    except ValueError as error:
        raise InputError(f"{where}: not valid {language} ({error}). {advice}") from None
    except RecursionError:
        raise InputError(f"{where}: nested too deeply. {advice}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that a bad merge left twice would otherwise drop a check in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found
