"""Record a process's rank as it joins its job, so that a rank which runs no DiT is not taken for a lost one."""

import functools
from typing import Any

import torch

from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import current, guarded


@guarded
def _joined(group: Any) -> None:
    # From its first call on, a process keeps the rank that it had then.
    if (capture := current()) and not capture.process.device:
        capture.describe(rank=group.rank(), world_size=group.size())


def install(capture: Capture) -> None:
    # `init_process_group` has many aliases by now, and each of them ends in this function.
    module = getattr(torch.distributed, "distributed_c10d", None)
    if (original := getattr(module, "_update_default_pg", None)) is None:
        return

    @functools.wraps(original)
    def update(pg: Any) -> None:
        original(pg)
        if isinstance(pg, torch.distributed.ProcessGroup):
            _joined(pg)

    capture.patch(module, "_update_default_pg", update)
