"""What a person would write by hand: `python -m benchmarks.baselines floor|torch LEFT RIGHT`. Exit 1 is a mismatch."""

import sys
from pathlib import Path

BLOCK = 1 << 19


def floor(left: Path, right: Path) -> bool:
    """Read every byte and compare it, with no idea of tensors."""
    equal = True
    for path in sorted(left.iterdir()):
        with path.open("rb", buffering=0) as ours, (right / path.name).open("rb", buffering=0) as theirs:
            while block := ours.read(BLOCK):
                equal &= block == theirs.read(BLOCK)
    return equal


def torch_loop(left: Path, right: Path) -> bool:
    """It gives no statistics, and takes 0.0 for -0.0."""
    import torch
    from safetensors.torch import load_file

    equal = True
    for path in sorted(left.iterdir()):
        theirs = load_file(right / path.name)
        for name, values in load_file(path).items():
            equal &= torch.equal(values, theirs[name])
    return equal


if __name__ == "__main__":
    sys.exit(not {"floor": floor, "torch": torch_loop}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3])))
