"""What a call's record holds."""

import threading
import weakref

import pytest
import torch
from torch import nn

from paritycheck import InputError, attach, load, tap
from paritycheck.dump.fingerprints import digest_array, sketch
from tests.hooks.support import Toy, events, holds, sites, toy_inputs, weights


def test_sites_come_in_execution_order_with_a_digest_for_each_row(out):
    model, (latent, timestep) = Toy(), toy_inputs()
    attach(model, out)
    output = model(timestep=timestep, hidden_states=latent, scale=2.0)
    (call,) = events(out)
    assert sites(call)[:9] == [
        *("input.hidden_states", "input.timestep", "embed(input)", "embed", "blocks.0(hidden_states)"),
        *("blocks.0(cond)", "blocks.0.norm(input)", "blocks.0.norm", "blocks.0.proj(input)"),
    ]
    assert sites(call)[-2:] == ["blocks.1", "output"]
    assert call.layout.arguments == {"scale": 2.0}
    assert holds(call, "output", output) and holds(call, "input.timestep", timestep)
    embedded = model.embed(latent).detach().numpy()
    assert [call.site(row, "embed").digest for row in range(2)] == [digest_array(row) for row in embedded]
    assert call.site(0, "embed").load() is None
    assert (call.sketches[1] == sketch(latent[1].numpy())).all()
    assert call.record.grad and not call.record.held and call.record.side is None


class Overwrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Identity()

    def forward(self, x):
        y = self.act(self.first(x))
        y.mul_(2)
        return self.last(y), self.last(y.transpose(1, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_is_recorded_before_it_is_overwritten(out, mode):
    model, latent = Overwrites(), toy_inputs()[0]
    attach(model, out, values="all")
    with mode():
        output, transposed = model(latent)
    (call,) = events(out)
    assert holds(call, "first", model.first(latent)) and holds(call, "last(input)", output)
    assert holds(call, "last#2", transposed) and holds(call, "output[1]", transposed)
    slots = {slot.site: slot for slot in call.layout.slots}
    assert slots["last#2"].strides == transposed.stride() and slots["last#2"].module == "last"
    assert slots["last(input)"].source is None
    assert slots["act(input)"].source == (call.table.index["first"] if mode is torch.no_grad else None)


class Anything(nn.Module):
    def forward(self, hidden_states, **others):
        return {"sample": hidden_states}


def test_rows_broadcast_cond_lists_and_odd_dtypes(out):
    model = Anything()
    attach(model, out)
    odd = {str(dtype)[6:]: torch.ones(2, 3).to(dtype) for dtype in (torch.bool, torch.float8_e5m2, torch.int64)}
    odd["complex"] = torch.randn(2, 3, dtype=torch.complex64).conj()
    others = {"one": torch.ones(1, 3), "flat": torch.ones(6), "number": torch.tensor(3.0), "empty": torch.ones(2, 0)}
    lists = {"only": [None, torch.ones(2)], "pair": (torch.ones(2), torch.ones(2)), "named": {"a": torch.ones(2)}}
    model(torch.ones(2, 4, dtype=torch.bfloat16), **others, **lists, **odd)
    (call,) = events(out)
    assert [(slot.site[6:], slot.shape, slot.split) for slot in call.layout.slots[1:10]] == [
        *(("one", (1, 3), False), ("flat", (6,), False), ("flat", (3,), True), ("number", (1,), False)),
        *(("empty", (1, 0), True), ("only", (1,), True), ("pair[0]", (1,), True), ("pair[1]", (1,), True)),
        ("named.a", (1,), True),
    ]
    assert all(holds(call, f"input.{name}", tensor.resolve_conj()) for name, tensor in odd.items())


def test_a_tensor_with_no_dense_elements_is_left_out_and_noted(out):
    model, freed = Anything(), torch.ones(4, 4)[2:]
    freed.untyped_storage().resize_(0)
    attach(model, out)
    odd = {"freed": freed, "meta": torch.ones(2, device="meta"), "sparse": torch.eye(2).to_sparse()}
    model(torch.ones(2, 4), **odd)
    (call,) = events(out)
    assert sites(call) == ["input.hidden_states", "output"]
    assert [note.split()[0] for note in call.folder.notes] == [f"input.{name}" for name in odd]


def test_outputs_are_recorded_as_forward_hooks_leave_them(out):
    model, inputs = Toy(), toy_inputs()
    model.embed.register_forward_hook(lambda module, args, output: output + 1)
    model.register_forward_hook(lambda module, args, output: output * 2)
    attach(model, out, values="all")
    hooked, direct = model(*inputs), model.forward(*inputs)
    first, second = events(out)
    assert holds(first, "embed", model.embed(inputs[0])) and holds(first, "output", hooked)
    assert holds(second, "output", direct) and not torch.equal(hooked, direct)
    assert len(model._forward_hooks) == len(model.embed._forward_hooks) == 1


def test_a_failed_call_leaves_no_record_and_no_wrapper(out):
    model = Toy()
    own = model.blocks[0].norm.forward = lambda x: x
    attach(model, out)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(2, 3, 5), torch.ones(2))
    assert "forward" not in vars(model.embed) and model.blocks[0].norm.forward is own
    model(*toy_inputs())
    assert len(events(out)) == 1


def test_replaced_modules_and_changed_settings_are_seen(out):
    model, inputs = Toy(), toy_inputs()
    attach(model, out)
    model(*inputs)
    model.blocks[0].norm.eps, model.blocks[0].drop.p = 0.5, 0.25
    model(*inputs)
    model.eval().embed = nn.Sequential(nn.Linear(16, 16))
    model(*inputs)
    calls = events(out)
    settings = [{module.path: module.settings for module in call.layout.modules} for call in calls]
    assert [each["blocks.0.norm"]["eps"] for each in settings] == [1e-5, 0.5, 0.5]
    assert [each["blocks.0.drop"].get("training") for each in settings] == [None, True, False]
    assert [call.record.used_rng for call in calls] == [False, True, False]
    assert "embed.0" in sites(calls[2]) and ("embed.0", "weight") in weights(calls[2])


def test_weights_are_read_again_when_they_change(out):
    model, inputs = Toy(), toy_inputs()
    model.unused = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, out)
    model(*inputs)
    model(*inputs).sum().backward()
    optimizer.step()
    model(*inputs)
    model.table.data.zero_()
    model(*inputs)
    calls, (update,) = events(out), events(out, "update")
    assert calls[0].record.weights == calls[1].record.weights and len({call.record.weights for call in calls}) == 3
    assert [call.record.optimizer_steps for call in calls] == [0, 0, 1, 1]
    assert calls[0].record.held and update.record.holds == (calls[0].record.instance,)
    last = weights(calls[3])
    assert last["", "table"].buffer and last["", "table"].zero and ("unused", "bias") in last
    half = model.embed.weight.detach().half()
    assert last["embed", "weight"].casts["float16"] == f"{digest_array(half.numpy()):016x}"
    assert last["embed", "weight"].round_trips["float16"] == f"{digest_array(half.float().numpy()):016x}"


def test_threads_share_a_model(out):
    model = Toy()
    attach(model, out)
    threads = [threading.Thread(target=lambda: [model(*toy_inputs()) for _ in range(10)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    calls = events(out)
    assert len(calls) == 30 and len({call.digests.tobytes() for call in calls}) == 1
    assert "forward" not in vars(model.embed)


def test_capture_keeps_no_model_alive(out):
    model = Toy()
    attach(model, out)
    model(*toy_inputs())
    alive = weakref.ref(model.embed)
    del model
    assert alive() is None


def test_ops_are_recorded_within_one_module_and_change_no_bit(out):
    model, inputs = Toy(), toy_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        plain = model(*inputs)
    attach(model, out, ops=["blocks.1.proj"])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(*inputs), plain)
    (call,) = events(out)
    ops = [slot for slot in call.layout.slots if slot.role == "op"]
    assert {slot.module for slot in ops} == {"blocks.1.proj"}
    assert (ops[0].site, ops[0].from_dtypes, ops[0].dtype) == ("blocks.1.proj@0:_to_copy", ("float32",), "bfloat16")
    assert next(slot.from_dtypes for slot in ops if slot.site.endswith(":addmm")) == ("bfloat16",) * 3
    assert call.site(1, ops[-1].site).digest == call.site(1, "blocks.1.proj").digest


def test_tap_inside_and_outside_a_call(out):
    model = Toy()
    assert tap("before", model.table) is model.table
    model.embed.register_forward_pre_hook(lambda module, args: tap("doubled", args[0] * 2))
    attach(model, out)
    latent, timestep = toy_inputs()
    tap("mean", model(latent, timestep).bfloat16())
    (call,), (tapped,) = events(out), events(out, "tap")
    assert holds(call, "tap.doubled", latent * 2)
    assert (sites(tapped), tapped.layout.slots[0].from_dtypes) == (["step.mean"], ("bfloat16",))
    with pytest.raises(InputError, match="number 1 is a record of the kind tap, not a call of the DiT"):
        load(out, "output", call=1)


def test_load_gives_any_tensor_or_says_why_not(out):
    model, inputs = Toy(), toy_inputs()
    attach(model, out)
    outputs = [model(*inputs), model(*toy_inputs(seed=1))]
    assert (load(out, "output") == outputs[0].detach().numpy()).all()
    assert (load(str(out), "output", call=1, row=1) == outputs[1][1:].detach().numpy()).all()
    for site, options, message in [
        ("embed", {}, "only the digest of embed was kept. Capture again with --values all"),
        ("embed.weight", {}, "only the digest"),
        ("outptu", {}, "Did you mean 'output'"),
        ("output", {"call": 2}, "no call 2"),
        ("output", {"row": 5}, r"row 5 is not in this call, which kept the rows \[0, 1\]"),
    ]:
        with pytest.raises(InputError, match=message):
            load(out, site, **options)


def test_attach_refuses_bad_options_and_an_old_dump(out):
    with pytest.raises(InputError, match="side 'left' is unknown"):
        attach(Toy(), out, side="left")
    with pytest.raises(InputError, match=r"needs a torch\.nn\.Module"):
        attach(len, out)
    assert not out.exists()
    (out / "process-elsewhere-1-00").mkdir(parents=True)
    (out / "process-elsewhere-1-00/process.json").write_text("{}")
    with pytest.raises(InputError, match="never written over"):
        attach(Toy(), out)
