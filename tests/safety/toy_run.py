"""A user's training loop on a model that needs torch alone: `toy_run.py --epochs N [--any-other-option VALUE]`."""

import argparse
import os
import time

import torch

from tests.hooks.support import Toy
from tests.windows import long_run

CAPTURE = ("--model=Toy", "--tap=tests.windows.long_run:step")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10**9)
    parser.add_argument("--pid-file")
    parser.add_argument("--pause", type=float, default=0.05)
    options, _ = parser.parse_known_args()
    torch.manual_seed(0)
    model = Toy()
    if distributed := "RANK" in os.environ:
        torch.distributed.init_process_group(
            "gloo", os.environ["TOY_STORE"], rank=int(os.environ["RANK"]), world_size=2
        )
        torch.manual_seed(1 + torch.distributed.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(options.epochs):
        long_run.score(model, long_run.sample(model), 1).mean().backward()
        for parameter in model.parameters() if distributed else ():
            torch.distributed.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        if options.pid_file and not epoch:
            with open(options.pid_file, "w") as file:
                file.write(str(os.getpid()))
        time.sleep(options.pause)


if __name__ == "__main__":
    main()
