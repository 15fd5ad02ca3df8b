"""`paritycheck show`: what a dump holds."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paritycheck.commands.console import progress
from paritycheck.commands.options import path_argument
from paritycheck.errors import InputError
from paritycheck.private import shell_line
from paritycheck.report.tables import table_lines
from paritycheck.report.text import printable

if TYPE_CHECKING:
    from paritycheck.dump.opened import Dump, Event

_BRIEF = 12


def show(
    dump: Annotated[Path, path_argument("DUMP", "A dump's folder.")],
    site: Annotated[str | None, typer.Argument(metavar="SITE", help="The tensor to print.")] = None,
    call: Annotated[
        int | None, typer.Option("--call", metavar="N", help="Which call or step. [default: the first]")
    ] = None,
    row: Annotated[int | None, typer.Option("--row", metavar="N", help="Which row of SITE. [default: all]")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Shorten nothing; list arguments and weights too.")] = False,
) -> None:
    """List a dump's processes, calls, sites and sizes, or print SITE: a site, a module's argument or a weight."""
    from paritycheck.dump.reader import open_dump

    if row is not None and site is None:
        raise InputError("--row picks a row of one tensor. Name it: paritycheck show DUMP SITE --row N")
    with progress() as report:
        found = open_dump(dump, report)
    for line in _overview(found, call, everything) if site is None else _tensor(found, site, call, row, everything):
        print(printable(line))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], everything: bool) -> Iterator[str]:
    half = _BRIEF // 2
    shortened = not everything and len(rows) > _BRIEF + 1
    yield ""
    for number, line in enumerate(table_lines(header, [*rows[:half], *rows[-half:]] if shortened else rows)):
        yield line
        if shortened and number == half:
            yield f"... {len(rows) - _BRIEF} more; --all lists them"


def _overview(dump: "Dump", call: int | None, everything: bool) -> Iterator[str]:
    from paritycheck.commands.captured import size_on_disk, summary
    from paritycheck.dump.browse import numbered, timeline

    events = timeline(dump)
    if call is not None:
        numbered(dump, events, call)
    yield summary(dump)
    yield from (f"Incomplete: {gap}" for gap in dump.gaps)
    yield from (f"Capped by the byte budget: {folder.path}" for folder in dump.folders if folder.capped)
    yield from dict.fromkeys(f"Note: {note}" for folder in dump.folders for note in folder.notes)
    processes = []
    for folder in sorted(dump.folders, key=lambda folder: not folder.events):
        process, kinds = folder.process, Counter(event.record.kind for event in folder.events)
        command = shell_line([Path(word).name for word in process.command[:1]] + [*process.command[1:]])
        name, rank = f"{process.host}:{process.pid}", f"{process.rank}/{process.world_size}"
        counts = (kinds["call"], kinds["step"], kinds["update"])
        processes.append((name, rank, *counts, size_on_disk(folder.path), command if everything else command[:40]))
    yield from _table(("process", "rank", "calls", "steps", "updates", "size", "command"), processes, everything)
    if call is None:
        calls = [_call_row(number, event) for number, event in enumerate(events)]
        yield from _table(("call", "kind", "pid", "side", "rows", "state"), calls, everything)
        call = next((number for number, event in enumerate(events) if event.record.kind == "call"), None)
    if call is not None:
        yield from _sites(call, events[call], everything)


def _call_row(number: int, event: "Event") -> tuple[object, ...]:
    record = event.record
    facts = {
        f"request {record.request} step {record.step}": record.request is not None,
        f"{record.branch}": record.branch,
        "warm-up": record.warm_up,
        "grad": record.grad,
        "adapter off": record.adapters == (),
        f"autocast {record.autocast}": record.autocast,
        "compiled": record.compiled,
        f"updates {record.optimizer_steps}": record.optimizer_steps,
    }
    state = ", ".join(fact for fact, holds in facts.items() if holds)
    return number, record.kind, event.folder.process.pid, record.side or "-", len(event.digests), state


def _sites(number: int, event: "Event", everything: bool) -> Iterator[str]:
    from rich.filesize import decimal

    from paritycheck.dump.browse import weights_of
    from paritycheck.numerics.dtypes import DTYPES, short

    def row(name: str, dtype: str, shape: tuple[int, ...]) -> tuple[object, ...]:
        size = decimal(math.prod(shape) * DTYPES[dtype].itemsize) if dtype in DTYPES else "-"
        return name, short(dtype), list(shape), size

    slots = [event.layout.slots[index] for index in sorted(event.table.index.values())]
    rows = [row(slot.site, slot.dtype, slot.shape) for slot in slots if everything or slot.role != "argument"]
    yield from ("", f"Call {number}: {event.layout.model or 'an optimizer update'}")
    yield from _table(("site", "dtype", "shape of a row", "size"), rows, everything)
    if everything and (weights := weights_of(event)):
        rows = [row(name, weight.dtype, weight.shape) for name, weight in weights.items()]
        yield from _table(("weight", "dtype", "shape", "size"), rows, everything)


def _tensor(dump: "Dump", site: str, call: int | None, row: int | None, everything: bool) -> Iterator[str]:
    import numpy as np

    from paritycheck.dump import browse
    from paritycheck.numerics.dtypes import is_float, short, widen

    number, event = browse.find(dump, site, call)
    array = browse.values(event, site, row)
    yield f"{site} in call {number}: {short(array.dtype.name)} {list(array.shape)}"
    yield "digests " + " ".join(f"{part.digest:016x}" for part in browse.parts(event, site, row))
    if array.dtype.kind != "c" and (finite := (wide := widen(array))[np.isfinite(wide)]).size:
        spread = f"min {finite.min():.6g}, max {finite.max():.6g}, mean {finite.mean():.6g}"
        yield f"{spread}, not finite {array.size - finite.size}"
    printed = array.astype(np.float32) if is_float(array.dtype.name) and array.itemsize < 4 else array
    yield from np.array2string(printed, threshold=sys.maxsize if everything else 200, floatmode="unique").splitlines()
