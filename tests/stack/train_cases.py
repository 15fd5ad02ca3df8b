"""Under torchrun, train each case into a dump of its own, so that all share one launch: train_cases.py WORK CASE..."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import faults
import torch
import torch.distributed as dist
import trainer

from paritycheck.hooks.capture.current import active
from paritycheck.hooks.install import start


def main(work, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    settings = active().settings
    for case in cases:
        start(replace(settings, out=str(Path(settings.out, case))), discover=True)
        torch.manual_seed(0)
        trajectories = torch.load(work / f"rollout-{case if case in ('merge', 'off') else 'dynamic'}.pt")
        getattr(faults, case, trainer.Trainer)(work).run(trajectories, off_policy=case == "clean")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
    # gloo's teardown aborts now and then, with or without capture.
    os._exit(0)
