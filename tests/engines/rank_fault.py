"""An engine plugin: while the file that RANK_FAULT names exists, one module's output is wrong on the second rank."""

import os
from pathlib import Path

import torch

SITE = "transformer_blocks.1.ff"


def plant(dit):
    def spoil(module, inputs, output):
        active = torch.distributed.get_rank() == 1 and Path(os.environ["RANK_FAULT"]).exists()
        return output + output.roll(1, -1) if active else output

    dit.get_submodule(SITE).register_forward_hook(spoil)
