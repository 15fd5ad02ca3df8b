"""Run the command line in this process, and write the files that tests give it."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from paritycheck.commands import main
from paritycheck.dump.tensor_file import DTYPE_NAMES

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def text(self):
        """Both streams, with the wrapping undone."""
        return " ".join(f"{self.out} {self.err}".split())


def cli(*arguments):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    argv = ["paritycheck", *map(str, arguments)]
    with mock.patch("sys.argv", argv), redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main()
    outcome = Outcome(stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
    assert "a fault in paritycheck itself" not in outcome.err, outcome.err
    return outcome


def save(path, **tensors):
    """Write safetensors by hand, since the library's numpy writer does not take every dtype."""
    codes = {name: code for code, name in DTYPE_NAMES.items()}
    header, data = {}, b""
    for name, values in tensors.items():
        values = np.asarray(values)
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": codes[values.dtype.name], "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def pair(folder, left, right):
    return save(folder / "left.safetensors", **left), save(folder / "right.safetensors", **right)


def nudged(values, ulps=1, at=0):
    """A copy with one element some ULPs farther from zero."""
    moved = values.copy()
    moved.reshape(-1).view(f"u{moved.itemsize}")[at] += ulps
    return moved


def write(path, text):
    path.write_text(text)
    return path


def stream_lines(metrics):
    """The lines that a run with these series logs."""
    lines = {}
    for name, points in metrics.items():
        key = f"{name.partition('/')[0]}/step"
        for step, value in points:
            lines.setdefault((key, step), {"step_key": key, key: step})[name] = value
    return [json.dumps(line) for line in lines.values()]


def stream(path, metrics):
    return write(path, "\n".join(stream_lines(metrics)) + "\n")
