"""XXH3-64 of each chunk of each row, as a Triton kernel. It is integer arithmetic with no atomics, so every run agrees.

Only the algorithm's path for inputs above 240 bytes is here; shorter rows travel to the host as they are.
"""

import functools

import torch
import triton
import triton.language as tl

from paritycheck.dump.fingerprints import CHUNK

# XXH3's default secret, primes and first accumulators, as its specification gives them.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_P32 = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D)
_P64 = (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
_START = (_P32[2], _P64[0], _P64[1], _P64[2], _P64[3], _P32[1], _P64[4], _P32[0])
_AVALANCHE = 0x165667919E3779F9

# Where each of these lies in the table of constants, in words. The secret itself comes first.
_SCRAMBLE, _LAST, _MERGE, _FIRST, _FACTORS = (tl.constexpr(offset) for offset in (16, 24, 32, 40, 48))
# Blocks of 1 KiB that are loaded together. Only their scrambles must follow one another.
_TILE = tl.constexpr(8)


@functools.cache
def _constants(device: torch.device) -> torch.Tensor:
    numbers = b"".join(number.to_bytes(8, "little") for number in (*_START, _P32[0], _P64[0], _AVALANCHE))
    table = _SECRET + _SECRET[121:185] + _SECRET[11:75] + numbers
    return torch.frombuffer(bytearray(table), dtype=torch.int64).to(device)


@triton.jit
def _constant(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(table + index).to(tl.uint64, bitcast=True)


@triton.jit
def _words(data: tl.tensor, offsets: tl.tensor, mask: tl.tensor, aligned: tl.constexpr) -> tl.tensor:
    if aligned:
        words = tl.load((data + offsets).to(tl.pointer_type(tl.uint64)), mask=mask, other=0)
    else:
        words = tl.zeros(offsets.shape, tl.uint64)
        for byte in tl.static_range(8):
            words |= tl.load(data + offsets + byte, mask=mask, other=0).to(tl.uint64) << (8 * byte)
    return words


@triton.jit
def _stripe(
    data: tl.tensor, starts: tl.tensor, lanes: tl.tensor, keys: tl.tensor, mask: tl.tensor, aligned: tl.constexpr
) -> tl.tensor:
    """What a stripe of 64 bytes adds to each of the eight accumulators."""
    keyed = _words(data, starts + 8 * lanes, mask, aligned) ^ keys
    return (keyed << 32 >> 32) * (keyed >> 32) + _words(data, starts + 8 * (lanes ^ 1), mask, aligned)


@triton.jit
def _folded_product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """The two halves of the 128-bit product, xored."""
    left_low, left_high, right_low, right_high = left << 32 >> 32, left >> 32, right << 32 >> 32, right >> 32
    upper = left_high * right_low
    cross = (left_low * right_low >> 32) + (upper << 32 >> 32) + left_low * right_high
    return (left * right) ^ (left_high * right_high + (upper >> 32) + (cross >> 32))


@triton.jit(do_not_specialize=["first", "size", "chunks"])
def _hash(
    data: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    chunks: tl.tensor,
    chunk_size: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, chunk = program // chunks, program % chunks
    data += row * size + chunk * chunk_size
    length = tl.where(chunk == chunks - 1, size - chunk * chunk_size, chunk_size).to(tl.int32)
    # The last 64 bytes are always taken apart, whole or not.
    stripes, blocks = (length - 1) // 64, (length - 1) // 1024

    lanes, in_block, in_tile = tl.arange(0, 8), tl.arange(0, 16)[None, :, None], tl.arange(0, _TILE)
    keys = _constant(table, in_block + lanes[None, None, :])
    scramble, prime = _constant(table, _SCRAMBLE + lanes), _constant(table, _FACTORS)
    accumulators = _constant(table, _FIRST + lanes)
    block = 0
    while block <= blocks:
        stripe = (block + in_tile[:, None, None]) * 16 + in_block
        inside = (stripe < stripes) & (lanes[None, None, :] >= 0)
        added = _stripe(data, stripe * 64, lanes[None, None, :], keys, inside, aligned)
        sums = tl.sum(tl.where(inside, added, 0), axis=1)
        for index in tl.static_range(_TILE):
            accumulators += tl.sum(tl.where(in_tile[:, None] == index, sums, 0), axis=0)
            scrambled = (accumulators ^ (accumulators >> 47) ^ scramble) * prime
            accumulators = tl.where(block + index < blocks, scrambled, accumulators)
        block += _TILE
    accumulators += _stripe(data, length - 64, lanes, _constant(table, _LAST + lanes), lanes >= 0, aligned)

    left, right = tl.split(tl.reshape(accumulators ^ _constant(table, _MERGE + lanes), (4, 2)))
    result = length.to(tl.uint64) * _constant(table, _FACTORS + 1) + tl.sum(_folded_product(left, right), axis=0)
    result = (result ^ (result >> 37)) * _constant(table, _FACTORS + 2)
    tl.store(out + first + program, (result ^ (result >> 32)).to(tl.int64, bitcast=True))


def hash_chunks(data: torch.Tensor, rows: int, chunks: int, out: torch.Tensor, first: int) -> None:
    """Queue the digests of `chunks` chunks for each of the `rows` rows of a flat uint8 tensor, to `out[first:]`."""
    size = len(data) // rows
    aligned = size % 8 == 0 and data.data_ptr() % 8 == 0
    _hash[(rows * chunks,)](data, out, _constants(data.device), first, size, chunks, CHUNK, aligned)
