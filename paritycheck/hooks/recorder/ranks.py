"""Record a process's rank as it joins its job, so that a rank which runs no DiT is not taken for a lost one."""

import functools
from typing import Any

import torch

from paritycheck.hooks.capture.current import current, guarded
from paritycheck.hooks.capture.patches import Patches


@guarded
def _joined(group: Any) -> None:
    # From its first call on, a process keeps the rank that it had then.
    if (sink := current()) and not sink.process.device:
        sink.describe(rank=group.rank(), world_size=group.size())


def install(patches: Patches) -> None:
    # `init_process_group` has many aliases by now, and each of them ends in this function.
    module = getattr(torch.distributed, "distributed_c10d", None)
    if (original := getattr(module, "_update_default_pg", None)) is None:
        return

    @functools.wraps(original)
    def update(pg: Any) -> None:
        original(pg)
        if isinstance(pg, torch.distributed.ProcessGroup):
            _joined(pg)

    patches.patch(module, "_update_default_pg", update)
