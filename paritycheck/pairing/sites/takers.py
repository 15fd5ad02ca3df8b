"""Find the modules that first take an input of the model, as it was given or after the model has scaled or cast it."""

import math
from collections.abc import Sequence

import numpy as np

from paritycheck.dump.schema import Slot
from paritycheck.dump.sites import lies_in
from paritycheck.model.view import Role
from paritycheck.run.rows import DumpRow


def takers_of(rows: Sequence[DumpRow], input_slot: int) -> list[int]:
    """The slots of their arguments, in the order of execution. `rows` have one layout.

    What was made from an input is known by how it varies: it is equal in rows where the input is, and no constant.
    """
    table = rows[0].event.table
    slots, given = table.layout.slots, table.layout.slots[input_slot]
    digests = np.stack([row.event.digests[row.index] for row in rows])

    def column(index: int) -> tuple[int, ...]:
        return tuple(digests[:, table.columns[index]].tolist())

    own, role = column(input_slot), table.view.role(given.site)
    arguments = {index: column(index) for index, slot in enumerate(slots) if slot.role == "argument"}
    inputs = {column(index) for index, slot in enumerate(slots) if slot.role == "input"}
    made = (
        found
        for index, found in arguments.items()
        if _could_come_from(slots[index], given, role)
        and (found == own or found not in inputs)
        and _follows(found, own)
    )
    first = next(made, own)
    return [index for index, found in arguments.items() if found in (own, first)]


def innermost(slots: Sequence[Slot], takers: Sequence[int]) -> list[int]:
    """Without the modules that only pass it on."""
    paths = {slots[index].module for index in takers}
    outer = {path for path in paths if any(other != path and lies_in(other, path) for other in paths)}
    return [index for index in takers if slots[index].module not in outer]


def _could_come_from(argument: Slot, given: Slot, role: Role) -> bool:
    """A latent may be packed, a timestep repeated for each token, and a text padded."""
    if math.prod(argument.shape) == math.prod(given.shape):
        return True
    if role == "timestep":
        return len(argument.shape) == 1
    return role != "latent" and argument.shape[-1:] == given.shape[-1:]


def _follows(made: Sequence[int], given: Sequence[int]) -> bool:
    return len(set(zip(given, made, strict=True))) == len(set(given)) and (len(set(made)) > 1) == (len(set(given)) > 1)
