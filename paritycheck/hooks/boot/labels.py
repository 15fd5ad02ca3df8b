"""Let a program say what a pass of its model is for."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, get_args

from paritycheck.errors import InputError

Label = Literal["rollout", "train", "reference", "ignore"]

CURRENT_LABEL: ContextVar[Label | None] = ContextVar("paritycheck.label", default=None)


@contextlib.contextmanager
def label(name: Label) -> Iterator[None]:
    """Name the calls of the model that this thread makes inside the `with` block, or inside the decorated function.

    "rollout" and "train" give their side. "reference" marks a pass without grad that is not the policy's, and
    "ignore" any pass that should not be judged. Reports count both. Without a capture it does nothing.
    """
    if name not in get_args(Label):
        raise InputError(f"the label {name!r} is unknown. Give one of {', '.join(get_args(Label))}.")
    token = CURRENT_LABEL.set(name)
    try:
        yield
    finally:
        CURRENT_LABEL.reset(token)
