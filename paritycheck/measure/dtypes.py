"""The dtypes in which a call computes."""

from collections import Counter

from paritycheck.numerics.dtypes import is_float
from paritycheck.run.rows import DumpRow


def compute_dtype(row: DumpRow) -> str | None:
    """The dtype of the call's matrix products: that of autocast, or else of most weights."""
    return row.record.autocast or weight_dtype(row)


def weight_dtype(row: DumpRow) -> str | None:
    weights = row.event.folder.weights(row.record.weights)
    dtypes = Counter(w.dtype for w in weights if w.name == "weight" and len(w.shape) > 1 and is_float(w.dtype))
    return dtypes.most_common(1)[0][0] if dtypes else None


def activation_dtype(row: DumpRow) -> str | None:
    """That of most modules' outputs. It alone shows an autocast which the model enters itself."""
    dtypes = Counter(slot.dtype for slot in row.event.layout.slots if slot.role == "output" and is_float(slot.dtype))
    return dtypes.most_common(1)[0][0] if dtypes else None
