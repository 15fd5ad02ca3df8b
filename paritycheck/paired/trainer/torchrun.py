"""torchrun, with its store on loopback: `python -m paritycheck.paired.trainer.torchrun MAILBOX`."""

import sys
from pathlib import Path

from paritycheck.paired.children import end_with_parent
from paritycheck.paired.loopback import HOST, loopback_store
from paritycheck.paired.mailbox import START, TrainerStart, receive


def main(mailbox: Path) -> None:
    end_with_parent(mailbox)
    from torch.distributed import run

    ranks = receive(mailbox / START, TrainerStart).recipe.train.ranks
    # torchrun's own store shares the server that this process already has on the port.
    store = loopback_store()
    options = ["--nnodes=1", f"--nproc-per-node={ranks}", f"--master-addr={HOST}", f"--master-port={store.port}"]
    run.main(
        [*options, f"--log-dir={mailbox / 'torchrun'}", "--module", "paritycheck.paired.trainer.rank", str(mailbox)]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
