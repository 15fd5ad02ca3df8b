import pytest
import torch

import paritycheck
from paritycheck import InputError
from tests.support import SHARED, cli, needs_shared

WHOLE = torch.arange(32.0).reshape(1, 8, 4)


def dump(folder, value, *, rank=0, index=1, step=0, name="x", tags="", dims=None, **places):
    folder.mkdir(exist_ok=True)
    info = {
        f"{axis}_{key}": number
        for axis, place in places.items()
        for key, number in zip(("rank", "size"), place, strict=True)
    }
    meta = {"name": name, "dump_index": index, "sglang_parallel_info": info} | ({"dims": dims} if dims else {})
    file = f"step={step}___rank={rank}___dump_index={index}___name={name}{tags}.pt"
    torch.save({"value": value, "meta": meta}, folder / file)


@pytest.fixture
def one(tmp_path):
    dump(tmp_path / "one", WHOLE, dims="b s h")
    return tmp_path / "one"


@needs_shared
@pytest.mark.parametrize(
    ("left", "right", "code", "expected"),
    [
        ("base", "same", 0, ["14 of 14 tensors"]),
        (
            "base",
            "fault_weight",
            1,
            ["10 of 14", "other values at layers.1.output", "At step 0", "inputs are bit-exact"],
        ),
        ("base", "fault_timestep", 1, ["6 of 14", "2 dtype mismatches", "left 857.692, right 857.5", "input-cast"]),
        ("tp1", "tp2_same", 0, ["3 of 3 tensors"]),
        ("tp1", "tp2_fault", 1, ["1 of 3 tensors", "First at hidden[0, 2, 11]"]),
    ],
)
def test_real_dumps(left, right, code, expected):
    outcome = cli("compare", SHARED / "sglang_dumps" / left, SHARED / "sglang_dumps" / right, "--verbose")
    assert outcome.code == code
    assert [text for text in expected if text not in outcome.text] == []


def test_two_axes_with_zigzag_order(tmp_path, one):
    chunks = WHOLE.chunk(4, 1)
    for rank, (cp, tp) in enumerate([(1, 1), (0, 0), (1, 0), (0, 1)]):
        part = torch.cat([chunks[cp], chunks[3 - cp]], 1).chunk(2, 2)[tp]
        dump(tmp_path / "four", part, rank=rank, dims="b s[cp:zigzag] h[tp]", cp=(cp, 2), tp=(tp, 2))
    assert paritycheck.compare(one, tmp_path / "four").verdict == "parity"


def test_two_axes_on_one_dimension(tmp_path, one):
    for rank, part in enumerate(WHOLE.chunk(4, 1)):
        dump(tmp_path / "four", part, rank=rank, dims="b s[cp,sp] h", cp=(rank // 2, 2), sp=(rank % 2, 2))
    assert paritycheck.compare(one, tmp_path / "four").verdict == "parity"


def test_partial_sums(tmp_path, one):
    for rank, part in enumerate([WHOLE - 3, torch.full_like(WHOLE, 3)]):
        dump(tmp_path / "two", part, rank=rank, dims="b s h[tp:partial]", tp=(rank, 2))
    assert paritycheck.compare(one, tmp_path / "two").verdict == "parity"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "parity"), (1, "mismatch")])
def test_a_replica_on_the_second_rank_is_checked(tmp_path, one, offset, verdict):
    for rank in range(2):
        dump(tmp_path / "two", WHOLE + rank * offset, rank=rank, dims="b s h # tp:replicated", tp=(rank, 2))
    assert paritycheck.compare(one, tmp_path / "two").verdict == verdict


def test_a_recomputed_value_must_equal_the_first(tmp_path, one):
    dump(tmp_path / "again", WHOLE, tags="___recompute_status=original")
    dump(tmp_path / "again", WHOLE + 1, index=2, tags="___recompute_status=recompute")
    assert "recomputed value differs" in paritycheck.compare(one, tmp_path / "again").failures[0]


@pytest.mark.parametrize(
    ("dims", "ranks", "message"),
    [
        ("b s h[tp]", [0], "1 of its 2 parts along tp"),
        (None, [0, 1], "no axis in its dims tells them apart"),
        ("b s h[ep]", [0, 1], "no axis in its dims tells them apart"),
        ("s h[tp]", [0, 1], "name 2 dimensions, and it has 3"),
        ("b s h[tp:striped]", [0, 1], "'tp:striped' in its dims is not known"),
        ("b t[tp:zigzag] h", [0, 1], "packed tokens"),
    ],
)
def test_what_cannot_be_unsharded_is_refused(tmp_path, one, dims, ranks, message):
    for rank in ranks:
        dump(tmp_path / "two", WHOLE.chunk(2, 2)[rank], rank=rank, dims=dims, tp=(rank, 2))
    with pytest.raises(InputError, match=f"x at step 0 cannot be un-sharded: .*{message}"):
        paritycheck.compare(one, tmp_path / "two")


def test_equal_layouts_without_dims_are_compared_rank_by_rank(tmp_path):
    for side, fault in (("a", 0), ("b", 1)):
        for rank in range(2):
            dump(tmp_path / side, WHOLE + rank * (1 + fault), rank=rank, tp=(rank, 2))
    result = paritycheck.compare(tmp_path / "a", tmp_path / "b")
    assert (result.tensors.bit_exact, result.first_divergence) == (1, "x{rank=1}")


def test_order_repeats_and_tags(tmp_path):
    for side, fault in (("a", 0), ("b", 1)):
        dump(tmp_path / side, WHOLE, index=1, name="z")
        dump(tmp_path / side, WHOLE + fault, index=2, name="z")
        dump(tmp_path / side, WHOLE + fault, index=10, name="a", tags="___layer_id=3")
    dump(tmp_path / "a", WHOLE, index=11, step=1, name="z")
    result = paritycheck.compare(tmp_path / "a", tmp_path / "b")
    assert [(site.site, site.compared, site.bit_exact) for site in result.sites] == [
        ("z", 2, 1),
        ("a{layer_id=3}", 1, 0),
    ]
    assert result.failures == ("Only the left side has z at step 1.",)
