"""The device's digest: run by Triton's interpreter where there is no GPU, and compiled for one in any case."""

import subprocess
import sys

import pytest
import torch

from tests.hooks.support import environment, script

pytest.importorskip("triton")

PRELUDE = """
        import numpy as np, torch
        from paritycheck.dump.fingerprints import CHUNK, digest
        from paritycheck.hooks.tensors import device as hashing

        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
"""


def run(tmp_path, text, interpret=True):
    # Triton chooses between its interpreter and its compiler once, as a kernel is defined.
    choice = {"TRITON_INTERPRET": str(int(interpret and not torch.cuda.is_available()))}
    variables = environment(TRITON_CACHE_DIR=str(tmp_path / "cache"), **choice)
    command = [sys.executable, script(tmp_path, PRELUDE + text)]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_it_equals_the_hosts_digest_and_depends_on_every_bit_and_its_place(tmp_path):
    run(
        tmp_path,
        """
        def on_device(rows):
            queue = hashing.Queue(device)
            found = queue.digests(rows.to(device), len(rows))
            queue.collect()
            assert found() == [digest(row.view(torch.uint8).numpy().data) for row in rows]
            return found()

        for size in (0, 1, 240, 241, 256, 1023, 1024, 1025, 8192, 8193, 9001, 2 * CHUNK - 8, 2 * CHUNK, 3 * CHUNK + 8):
            on_device(torch.randint(256, (2 if size < CHUNK else 1, size), dtype=torch.uint8))
        on_device(torch.randint(256, (515,), dtype=torch.uint8)[3:].view(2, 256))
        assert hashing._kernel_works(device)

        base = torch.randn(20, 32).half()
        variants = [base, -base, base.flip(0), base.flip(1), base[[1, 0, *range(2, 20)]], base.roll(1)]
        for places in [[place] for place in range(0, 1280, 97)] + [[1, 3], [7, 15], [7, 71], [7, 1031]]:
            variants.append(base.clone())
            variants[-1].view(-1).view(torch.uint8)[places] ^= 1 << (places[0] % 8 if len(places) == 1 else 7)
        assert len(set(on_device(torch.stack(variants).flatten(1)))) == len(variants)
        """,
    )


def test_a_call_recorded_on_the_device_is_the_same_record_with_one_wait(tmp_path):
    run(
        tmp_path,
        """
        from paritycheck import attach, detach
        from tests.hooks.support import Toy, events, sites, toy_inputs, weights

        model, inputs, waits = Toy().to(device), [each.to(device) for each in toy_inputs(batch=3)], []
        collect = hashing.Queue.collect
        hashing.Queue.collect = lambda queue: (waits.append(queue), collect(queue))
        for rows in (1.0, 0.7):
            for where in ("host", "device"):
                hashing.hashes_on_device = lambda tensor: where == "device"
                attach(model, f"{where}{rows}", values="all", rows=rows, sites=["blocks.0*"])
                model(*inputs)
                waits.clear()
                model(*inputs)
                assert len(waits) == (where == "device")
                detach()
            host, queued = events(f"host{rows}")[1], events(f"device{rows}")[1]
            assert host.layout == queued.layout and weights(host) == weights(queued)
            assert (host.digests == queued.digests).all() and (host.sketches == queued.sketches).all()
            assert all(queued.site(0, site).load() is not None for site in sites(queued))
        """,
    )


def test_it_compiles_for_a_gpu_and_a_kernel_that_cannot_run_is_not_used(tmp_path):
    run(
        tmp_path,
        """
        import triton
        from triton.backends.compiler import GPUTarget
        from paritycheck.hooks.tensors.kernel import _hash

        types = {"data": "*u8", "out": "*i64", "table": "*i64", "first": "i32", "size": "i32", "chunks": "i32"}
        for aligned in (True, False):
            constants = {"chunk_size": CHUNK, "aligned": aligned}
            source = triton.compiler.ASTSource(_hash, types | dict.fromkeys(constants, "constexpr"), constants)
            assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
        assert not hashing._kernel_works(torch.device("cpu"))
        """,
        interpret=False,
    )
