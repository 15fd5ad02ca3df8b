"""`paritycheck align`: change a recipe as the findings say, until it has parity."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck._errors import InputError
from paritycheck.commands._compare import EXIT_CODES
from paritycheck.commands._console import progress, say

if TYPE_CHECKING:
    from paritycheck.comparator._result import Result
    from paritycheck.paired._align import Alignment
    from paritycheck.paired._schema import Recipe


def align(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file or a built-in name.")],
    out: Annotated[Path, typer.Option(metavar="RECIPE.toml", help="Where to write the aligned recipe.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe's key. May be repeated.")
    ] = None,
    dumps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to keep each round's dump. [default: under dumps/]")
    ] = None,
) -> None:
    """Run a recipe, change it as the findings say, and repeat until it has parity.

    Exits 0 for parity, 1 when no setting removes a mismatch, and 2 when inconclusive or when the input cannot be used.
    """
    from paritycheck.hooks._launch import prepare
    from paritycheck.paired._align import align_recipe
    from paritycheck.paired._recipe import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    existing = next(parent for parent in out.absolute().parents if parent.exists())
    if out.is_dir() or not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{out}: a recipe cannot be written here. Give --out a file in a folder that you can write.")
    alignment = align_recipe(loaded, prepare(dumps), _compare, say)
    _conclude(alignment, out)
    raise typer.Exit(EXIT_CODES[alignment.result.verdict])


def _compare(recipe: "Recipe", paths: Sequence[Path]) -> "Result":
    from paritycheck._api import compare

    with progress() as meter:
        return compare(*paths, clip_range=recipe.train.clip_range, progress=meter)


def _conclude(alignment: "Alignment", out: Path) -> None:
    from paritycheck.report._terminal import WIDTH, render
    from paritycheck.report._text import printable

    print(render(alignment.result, width=WIDTH, colour=False))
    aligned = alignment.result.verdict == "parity"
    outcome = "Aligned" if aligned else "Not aligned: no further setting helps"
    lines = [f"{outcome}. Rounds: {alignment.rounds}, changes: {len(alignment.changes)}."]
    for change in alignment.changes:
        lines += [f"  {change}", f"    {change.finding.summary}"]
    if not aligned:
        lines.append(f"The evidence: {shlex.join(['paritycheck', 'compare', *map(str, alignment.dumps)])}")
    print("\n".join(map(printable, lines)), flush=True)
    # An unaligned recipe is worth keeping, but not at the price of an existing file.
    if aligned or (alignment.changes and not out.exists()):
        out.parent.mkdir(parents=True, exist_ok=True)
        draft = out.with_name(f".{out.name}.{os.getpid()}.partial")
        draft.write_text(alignment.text(), encoding="utf-8")
        draft.replace(out)
        print(printable(f"Wrote {out}."))
