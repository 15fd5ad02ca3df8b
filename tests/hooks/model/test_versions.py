"""When weights are read again, on the host and along a device's path, where waits and bytes are counted."""

import pytest
import torch

from paritycheck import attach, detach
from paritycheck.dump.fingerprints import CHUNK, digest
from paritycheck.hooks.capture import process
from paritycheck.hooks.capture.current import current
from paritycheck.hooks.model.weights import Reading
from paritycheck.hooks.tensors import device
from tests.hooks.support import Toy, events, sd3, sd3_inputs, sites, toy_inputs, weights

kernel = pytest.importorskip("paritycheck.hooks.tensors.kernel")


def _hash_chunks(data, rows, chunks, out, first):
    """What the kernel computes, without its interpreter's minutes. test_device.py holds the two equal."""
    for row, part in enumerate(data.clone().numpy().reshape(rows, -1)):
        for chunk in range(chunks):
            piece = part[chunk * CHUNK : (chunk + 1) * CHUNK if chunk < chunks - 1 else None]
            out.numpy().view("u8")[first + row * chunks + chunk] = digest(piece.data)


def _use_device_path(monkeypatch):
    """Returns a list that grows by one for each wait of the host."""
    waits, collect = [], device.Queue.collect
    monkeypatch.setattr(device, "hashes_on_device", lambda tensor: True)
    monkeypatch.setattr(kernel, "hash_chunks", _hash_chunks)
    monkeypatch.setattr(device.Queue, "collect", lambda queue: (waits.append(1), collect(queue)))
    return waits


@pytest.fixture(params=["host", "device"])
def waits(request, monkeypatch):
    return _use_device_path(monkeypatch) if request.param == "device" else None


@pytest.mark.parametrize("width", [16, 400])
@pytest.mark.parametrize("write", ["copy", "swap", "last"])
def test_a_write_through_data_is_noticed_by_the_next_call(out, waits, write, width):
    model, inputs = Toy(width), (torch.randn(1, 2, width), torch.rand(1))
    weight = model.blocks[1].proj.weight
    before = weight.detach().clone()
    attach(model, out)
    for _ in range(2):
        model(*inputs)
    if write == "swap":
        weight.data = before * 0.99
    elif write == "copy":
        weight.data.copy_(before * 0.99)
    else:
        weight.data[-1] += 1
    written = weight.detach().clone()
    model(*inputs)
    weight.data.copy_(before)
    model(*inputs)
    found = [weights(call)["blocks.1.proj", "weight"] for call in events(out)]
    expected = [before, before, written, before]
    assert [each.digest for each in found] == [f"{digest(each.numpy().data.cast('B')):016x}" for each in expected]
    assert all(each.casts for each in found)


def test_a_call_waits_once_and_a_reference_pass_reads_no_weight(out, waits, monkeypatch):
    model, weighed, weigh = sd3(), [], Reading._weigh
    monkeypatch.setattr(Reading, "_weigh", lambda *args: weighed.append(1) or weigh(*args))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    attach(model, out, loss=False)
    for _ in range(2):
        weighed.clear()
        for seed in range(2):
            with torch.no_grad(), model.disable_adapter():
                model(**sd3_inputs(seed=seed))
            with torch.no_grad():
                model(**sd3_inputs(seed=seed))
            model(**sd3_inputs(seed=seed)).sample.sum().backward()
        assert len(weighed) == len([*model.parameters(), *model.buffers()])
        optimizer.step()
    calls = events(out)
    # Each sampled version takes a wait to be told from the others, and one for each factor that is stored.
    factors = sum(parameter.requires_grad for parameter in model.parameters())
    assert len(calls) == 12 and (waits is None or len(waits) == len(calls) + 2 * (1 + factors))
    assert [any(name == "lora_B" for _, name in weights(call)) for call in calls[:3]] == [False, True, True]
    assert len({call.record.weights for call in calls}) == 3


def test_the_budget_is_charged_only_for_values_that_are_written(out, monkeypatch):
    model, inputs = Toy(), toy_inputs(tokens=512)
    attach(model, out / "host", values="all")
    with torch.inference_mode():
        model(*inputs)
    needed = current().writer.bytes_written
    detach()
    _use_device_path(monkeypatch)
    # In inference mode each argument is hashed again, so half of the values are duplicates. A rollout gets half.
    attach(model, out / "device", values="all", budget=2 * int(needed * 1.2))
    with torch.inference_mode():
        model(*inputs)
    (call,) = events(out / "device")
    assert all(call.site(row, site).load() is not None for site in sites(call) for row in range(2))
    assert abs(current().writer.bytes_written - needed) < 0.02 * needed and not call.folder.notes


def test_a_device_keeps_the_output_before_inner_values(out, monkeypatch):
    _use_device_path(monkeypatch)
    model = Toy()
    attach(model, out, values="all", budget=250_000)
    model(*toy_inputs(tokens=512))
    (call,) = events(out)
    assert all(call.site(row, "output").kept for row in range(2)) and not call.site(1, "blocks.1.proj").kept


def test_the_versions_of_cuda_are_recorded_where_it_computes(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    assert process.libraries(torch.device("cuda")).items() >= {("cuda", "12.8"), ("cudnn", "91002")}
    assert "cuda" not in process.libraries(torch.device("cpu"))
