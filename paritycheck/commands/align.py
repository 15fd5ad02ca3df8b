"""`paritycheck align`: change a recipe as the findings say, until it has parity."""

import os
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck.commands import options
from paritycheck.commands.compare import EXIT_CODES, print_report
from paritycheck.commands.console import progress, say
from paritycheck.errors import InputError
from paritycheck.files import write_whole
from paritycheck.result import PASSES

if TYPE_CHECKING:
    from paritycheck.paired.align import Alignment
    from paritycheck.paired.recipe.schema import Recipe
    from paritycheck.policy import Options
    from paritycheck.result import Result


@options.judges
def align(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file or a built-in name.")],
    out: Annotated[
        Path, options.path_option("--out", metavar="RECIPE.toml", text="Where to write the aligned recipe.")
    ],
    overrides: options.Overrides = None,
    dumps: Annotated[
        Path | None,
        options.path_option("--dumps", metavar="DIR", text="Where to keep each round's dump. [default: under dumps/]"),
    ] = None,
    *,
    policy: "Options",
    verbose: options.Verbose = False,
) -> None:
    """Run a recipe, change it as the findings say, and repeat until it has parity.

    Exits 0 for parity, 1 when no setting removes a mismatch, and 2 when inconclusive or when the input cannot be used.
    """
    from paritycheck.hooks.boot.launch import prepare
    from paritycheck.paired.align import align_recipe
    from paritycheck.paired.recipe.load import is_recipe, load_recipe
    from paritycheck.policy import policy_of

    # A bad option must not wait for the first run to end.
    policy_of(**policy)
    loaded = load_recipe(recipe, overrides or [])
    existing = next(parent for parent in out.absolute().parents if parent.exists())
    if out.is_dir() or not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{out}: a recipe cannot be written here. Give --out a file in a folder that you can write.")
    if out.exists() and not is_recipe(out):
        raise InputError(f"{out}: it is not a recipe, so it will not be replaced. Give --out a new name.")
    alignment = align_recipe(loaded, prepare(dumps), partial(_compare, policy), say)
    print_report(alignment.result, verbose)
    _conclude(alignment, out)
    sys.exit(EXIT_CODES[alignment.result.verdict])


def _compare(policy: "Options", recipe: "Recipe", paths: Sequence[Path]) -> "Result":
    from paritycheck.api.compare import compare

    chosen: Options = {"clip_range": recipe.train.clip_range, **policy}
    with progress() as meter:
        return compare(*paths, progress=meter, **chosen)


def _conclude(alignment: "Alignment", out: Path) -> None:
    from paritycheck.report.text import printable

    aligned = alignment.result.verdict in PASSES
    outcome = "Aligned" if aligned else "Not aligned: no further setting helps"
    lines = ["", f"{outcome}. Rounds: {alignment.rounds}, changes: {len(alignment.changes)}."]
    for change in alignment.changes:
        lines += [f"  {change}", f"    {change.finding.summary}"]
    if not aligned:
        lines.append(f"The evidence: {shlex.join(['paritycheck', 'compare', *map(str, alignment.dumps)])}")
    print("\n".join(map(printable, lines)), flush=True)
    # An unaligned recipe is worth keeping, but not at the price of an existing file.
    if aligned or (alignment.changes and not out.exists()):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, alignment.text().encode())
        print(printable(f"Wrote {out}."))
