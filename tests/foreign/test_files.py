import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import paritycheck
from paritycheck.dump.tensor_file import DTYPE_NAMES
from paritycheck.numerics.dtypes import DTYPES
from paritycheck.plain import tensors
from tests.support import cli, nudged, pair, save

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("dtype", DTYPE_NAMES.values())
def test_one_bit_decides_in_every_dtype(tmp_path, dtype):
    values = np.ones(6, DTYPES[dtype])
    flipped = values.copy()
    flipped.view(np.uint8)[-values.itemsize] ^= 1
    assert paritycheck.compare(*pair(tmp_path, {"x": values}, {"x": values})).verdict == "parity"
    result = paritycheck.compare(*pair(tmp_path, {"x": values}, {"x": flipped}))
    assert (result.verdict, result.sites[0].difference.first_index) == ("mismatch", (5,))


@pytest.mark.parametrize(
    ("left", "right", "code"),
    [
        (np.array([np.nan]), np.array([np.nan]), 0),
        (np.zeros((0, 3)), np.zeros((0, 3)), 0),
        (np.array(1.0), np.array(2.0), 1),
        (np.array([0.0]), np.array([-0.0]), 1),
        (X, X.astype(np.float16), 1),
        (X, X.view(np.int32), 1),
        (X, X.reshape(4, 3), 1),
        (np.zeros(0, np.float16), np.zeros(0), 1),
    ],
)
def test_parity_is_equal_bits_dtype_and_shape(tmp_path, left, right, code):
    assert cli("compare", *pair(tmp_path, {"x": left}, {"x": right})).code == code
    np.save(tmp_path / "a.npy", left)
    np.save(tmp_path / "b.npy", right)
    torch.save(torch.from_numpy(right), tmp_path / "b.pt")
    for other in ("b.npy", "b.pt"):
        assert cli("compare", tmp_path / "a.npy", tmp_path / other).code == code


def test_a_difference_in_a_later_block_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 20)
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 5)
    size = paritycheck.compare(*pair(tmp_path, {"x": X}, {"x": nudged(X, at=11)})).sites[0].difference
    assert (size.count, size.elements, size.first_index) == (1, 12, (2, 3))


def test_a_name_on_one_side_is_a_mismatch_and_no_common_name_is_unusable(tmp_path):
    outcome = cli("compare", *pair(tmp_path, {"x": X}, {"x": X, "y": X}))
    assert outcome.code == 1
    assert "Only the right side has y" in outcome.text
    outcome = cli("compare", *pair(tmp_path, {"x": X}, {"y": X}))
    assert outcome.code == 2
    assert "no tensor name in common (x against y)" in outcome.text


def test_folders_match_by_name_however_they_are_cut_into_files(tmp_path):
    save(tmp_path / "a" / "model.safetensors", **{"layers.10": nudged(X), "layers.2": nudged(X), "bias": X})
    save(tmp_path / "b" / "model-1.safetensors", **{"layers.10": X})
    save(tmp_path / "b" / "more" / "model-2.safetensors", **{"layers.2": X})
    np.save(tmp_path / "b" / "bias.npy", X)
    (tmp_path / "b" / "config.json").write_text("{}")
    result = paritycheck.compare(tmp_path / "a", tmp_path / "b")
    assert (result.tensors.compared, result.tensors.bit_exact, result.first_divergence) == (3, 1, "layers.2")
    assert "config.json" in result.notes[0]


def test_a_name_in_several_files_is_told_apart_by_its_file(tmp_path):
    for side, second in (("a", X), ("b", -X)):
        save(tmp_path / side / "step0.safetensors", x=X)
        save(tmp_path / side / "step1.safetensors", x=second)
    result = paritycheck.compare(tmp_path / "a", tmp_path / "b")
    assert (result.tensors.bit_exact, result.first_divergence) == (1, "step1:x")


def test_linked_folders_are_followed_and_a_dangling_link_is_refused(tmp_path):
    save(tmp_path / "a" / "x.safetensors", x=X, y=X)
    save(tmp_path / "b" / "x.safetensors", x=X)
    save(tmp_path / "elsewhere" / "y.safetensors", y=-X)
    (tmp_path / "b" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    assert paritycheck.compare(tmp_path / "a", tmp_path / "b").first_divergence == "y"
    (tmp_path / "b" / "gone.npy").symlink_to(tmp_path / "gone")
    assert "gone.npy: not a regular file" in cli("compare", tmp_path / "a", tmp_path / "b").err


def test_every_format_and_memory_layout_reads_the_same(tmp_path):
    reference = save(tmp_path / "a.safetensors", **{"block.0": X, "block.1": X.T.copy()})
    np.savez_compressed(tmp_path / "b.npz", **{"block.0": X.astype(">f4"), "block.1": X.T})
    torch.save({"block": [torch.nn.Parameter(torch.tensor(X)), torch.tensor(X).T]}, tmp_path / "c.pt")
    (tmp_path / "d").mkdir()
    np.save(tmp_path / "d" / "block.0.npy", X.astype(">f4"))
    np.save(tmp_path / "d" / "block.1.npy", X.T)
    for other in ("b.npz", "c.pt", "d"):
        result = paritycheck.compare(reference, tmp_path / other)
        assert (result.verdict, result.tensors.compared) == ("parity", 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_pt_files_keep_narrow_dtypes(tmp_path, dtype):
    narrow = torch.tensor(X).to(getattr(torch, dtype))
    torch.save({"x": narrow.T, "scalar": narrow[0, 1]}, tmp_path / "a.pt")
    other = save(tmp_path / "b.safetensors", x=X.T.astype(DTYPES[dtype]), scalar=np.array(2, DTYPES[dtype]))
    assert cli("compare", tmp_path / "a.pt", other).code == 0


@pytest.mark.parametrize(("left", "right"), [(1, 2), ("a", "b"), (None, 0.5), (2**70, 2**71)])
def test_plain_values_in_a_pt_file_are_compared(tmp_path, left, right):
    for name, value in (("a.pt", left), ("b.pt", right)):
        torch.save({"x": torch.ones(2), "setting": value}, tmp_path / name)
    assert paritycheck.compare(tmp_path / "a.pt", tmp_path / "b.pt").first_divergence == "setting"


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_file_is_refused_and_never_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    code = MakesAFolder(tmp_path / "ran")
    torch.save({"x": torch.ones(2), "code": code}, tmp_path / "a.pt")
    torch.save(code, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    np.save(tmp_path / "a.npy", np.array([code], object))
    np.savez(tmp_path / "a.npz", x=np.array([code], object))
    for name in ("a.pt", "legacy.pt", "module.pt", "a.npy", "a.npz"):
        outcome = cli("compare", tmp_path / name, tmp_path / name)
        assert (outcome.code, name in outcome.err) == (2, True)
    assert not (tmp_path / "ran").exists()


def test_pt_files_past_the_limits_are_refused(tmp_path):
    loop = []
    loop.append(loop)
    cases = {"holds itself": loop, "expands": torch.ones(1).expand(2**40), "dense": torch.eye(2).to_sparse()}
    for message, content in cases.items():
        torch.save(content, tmp_path / "a.pt")
        outcome = cli("compare", tmp_path / "a.pt", tmp_path / "a.pt")
        assert (outcome.code, message in outcome.text) == (2, True)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npy", "a.npz", "a.pt"])
@pytest.mark.parametrize("keep", [0, 0.5, 0.97])
def test_a_truncated_file_is_refused_by_name(tmp_path, name, keep):
    path = tmp_path / name
    writers = {".safetensors": lambda: save(path, x=X), ".npy": lambda: np.save(path, X)}
    writers |= {".npz": lambda: np.savez(path, x=X), ".pt": lambda: torch.save(torch.tensor(X), path)}
    writers[path.suffix]()
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    outcome = cli("compare", path, path)
    assert (outcome.code, name in outcome.err) == (2, True)


def test_nothing_to_compare_is_never_a_pass(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    save(tmp_path / "none.safetensors")
    for name in ("empty", "notes.txt", "none.safetensors", "missing"):
        for paths in ([tmp_path / name], [tmp_path / name] * 2):
            outcome = cli("compare", *paths)
            assert (outcome.code, name in outcome.err) == (2, True)
    assert cli("compare").code == 2


def test_only_pt_files_need_torch(tmp_path):
    torch.save(torch.ones(1), tmp_path / "a.pt")
    script = "import sys; sys.modules['torch'] = None; from paritycheck.commands import main; main()"
    reports = [word for kind in ("json", "markdown", "junit", "html") for word in (f"--{kind}", tmp_path / kind)]
    command = [sys.executable, "-c", script, "compare"]
    assert subprocess.run([*command, *pair(tmp_path, {"x": X}, {"x": X}), *reports]).returncode == 0
    refused = subprocess.run([*command, tmp_path / "a.pt", tmp_path / "a.pt"], capture_output=True, text=True)
    assert (refused.returncode, "pip install torch" in refused.stderr) == (2, True)
