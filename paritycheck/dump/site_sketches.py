"""Read the sketches of a call's modules. They are large beside its digests, so a record is read again for them."""

from functools import lru_cache

import numpy as np

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.opened import Event, Table
from paritycheck.dump.schema import SITE_SKETCHES
from paritycheck.dump.small_files import damaged
from paritycheck.dump.tensor_file import open_file
from paritycheck.dump.tokens import ITEM_SIZES, SKETCH_ELEMENTS, sketch_bytes
from paritycheck.numerics.dtypes import DTYPES


def site_sketches(event: Event, row: int) -> tuple[np.ndarray, np.ndarray]:
    """The digests of a row's tensors that have a sketch, and those sketches in float64. An older dump has none."""
    columns, width, by_dtype = _arrangement(event.table)
    if (data := _read(event)) is None:
        return np.zeros(0, np.uint64), np.zeros((0, SKETCH_ELEMENTS))
    if len(data) != width * len(event.digests):
        raise damaged(event.path, "its sketches do not fit its layout")
    values = np.empty((len(columns), SKETCH_ELEMENTS))
    with np.errstate(invalid="ignore"):
        for dtype, (lines, places) in by_dtype.items():
            values[lines] = data[row * width :][places].view(DTYPES[dtype]).astype(np.float64)
    return event.digests[row][columns], values


@lru_cache(maxsize=4)
def _read(event: Event) -> np.ndarray | None:
    file = open_file(event.path)
    if SITE_SKETCHES not in file.metadata and SITE_SKETCHES not in file.items:
        return None
    data = file.read(SITE_SKETCHES) if SITE_SKETCHES in file.items else None
    if data is None or file.metadata.get(SITE_SKETCHES) != f"{digest(data.data):016x}":
        raise damaged(event.path, "its sketches no longer match their checksum")
    return data


@lru_cache(maxsize=16)
def _arrangement(table: Table) -> tuple[np.ndarray, int, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """The columns that have a sketch, the bytes of a row, and by dtype the sketches' numbers and places."""
    slots = [(index, slot) for index, slot in enumerate(table.layout.slots) if sketch_bytes(slot)]
    starts = np.cumsum([0, *(sketch_bytes(slot) for _, slot in slots)])
    by_dtype = {}
    for dtype in {slot.dtype for _, slot in slots}:
        lines = np.flatnonzero([slot.dtype == dtype for _, slot in slots])
        by_dtype[dtype] = lines, starts[lines, None] + np.arange(SKETCH_ELEMENTS * ITEM_SIZES[dtype])
    return table.columns[[index for index, _ in slots]], int(starts[-1]), by_dtype
