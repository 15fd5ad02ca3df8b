"""What the process that forks the labs does once: the imports, and torch's set-up on first use."""

import gc
import importlib

import torch

from tests.labs import loop

torch.set_num_threads(1)
for module in ("tests.labs.pair", "paritycheck.hooks.install"):
    importlib.import_module(module)
loop.run("both", T=2, batches=1, ckpt="whole")
gc.freeze()
