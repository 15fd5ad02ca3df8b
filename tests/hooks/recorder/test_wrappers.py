"""PEFT, checkpointing, copies, DDP, FSDP2 and torch.compile: the same sites, and the same numbers."""

import copy
import functools
import sys

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from paritycheck import attach
from paritycheck.dump.reader import open_dump
from paritycheck.dump.schema import Lora
from tests.hooks.support import Toy, cli, events, holds, script, sd3, sd3_inputs, sites, toy_inputs, weights
from tests.stack.rollout import free_port

TO_Q = "transformer_blocks.0.attn.to_q"


def lora_of(call):
    return next(module.lora for module in call.layout.modules if module.path == TO_Q)


def test_a_lora_wrapper_is_a_leaf_with_its_state(out):
    model, inputs = sd3(), sd3_inputs()
    attach(model, out)
    model(**inputs)
    with model.disable_adapter():
        model(**inputs)
    model(**inputs, joint_attention_kwargs={"scale": 0.5})
    # peft 0.17 reaches the DiT in this way, past its hooks.
    model.base_model.model.forward(**inputs)
    model.merge_adapter()
    model(**inputs)
    on, off, halved, direct, merged = calls = events(out)
    assert TO_Q in sites(on) and not [site for site in sites(on) if "lora" in site or "base_" in site]
    assert {name for module, name in weights(on) if module == TO_Q} == {"weight", "bias", "lora_A", "lora_B"}
    assert (lora_of(on), lora_of(off)) == (Lora(state="active", scale=3.0, rank=2), Lora(state="off"))
    assert (lora_of(halved).scale, lora_of(merged).state) == (1.5, "merged")
    assert [call.record.adapters for call in calls] == [("default",), (), *[("default",)] * 3]
    assert (direct.digests == on.digests).all()
    assert weights(merged)[TO_Q, "weight"].digest != weights(on)[TO_Q, "weight"].digest


def _checkpointed(how):
    model = sd3()
    dit = model.base_model.model
    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    options = {"reentrant": {"use_reentrant": True}, "selective": {"use_reentrant": False, "context_fn": selective}}
    if how in options:
        dit.enable_gradient_checkpointing(functools.partial(checkpoint, **options[how]))
    elif how == "default":
        dit.enable_gradient_checkpointing()
    elif how == "wrapper":
        dit.transformer_blocks[0] = checkpoint_wrapper(dit.transformer_blocks[0])
    return model


def _train(model, whole):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    inputs = sd3_inputs()
    inputs["hidden_states"].requires_grad_()
    run = functools.partial(checkpoint, model, use_reentrant=False) if whole else model
    with torch.autocast("cpu", torch.bfloat16):
        loss = run(**inputs).sample.float().square().mean()
    loss.backward()
    gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    optimizer.step()
    return [*gradients, *model.parameters(), torch.get_rng_state()], len(gradients)


@pytest.mark.parametrize("how", ["none", "default", "reentrant", "selective", "wrapper", "whole"])
def test_gradients_and_updated_weights_are_the_same_under_capture(out, how):
    expected, count = _train(_checkpointed(how), how == "whole")
    model, bare = _checkpointed(how), sd3()
    attach(model, out, values="all")
    found, _ = _train(model, how == "whole")
    assert count == 8 and all(map(torch.equal, found, expected))
    attach(bare)
    _train(bare, False)
    call, control = events(out)
    assert sites(call) == sites(control) and call.record.autocast == "bfloat16"
    assert all(call.site(0, site).equals(control.site(0, site)) for site in sites(call))


def test_a_deep_copy_runs_its_own_weights(out):
    model, inputs = Toy(), toy_inputs()
    attach(model, out)
    before = model(*inputs)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(twin.embed.weight)
    assert not torch.equal(twin(*inputs), before) and len(events(out)) == 1


class Graphs:
    """A compiler that keeps what it was given, and whose results differ from eager's."""

    def __init__(self):
        self.code = []

    def __call__(self, graph, examples):
        self.code.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return lambda *args: [result + 1 for result in graph(*args)]


def _compile(how, model, backend):
    options = {"backend": backend, "fullgraph": True}
    if how == "wrapper":
        return torch.compile(model, **options)
    if how == "in place":
        model.compile(**options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "blocks in place":
        for block in model.blocks:
            block.compile(**options)
    else:
        model.blocks = torch.nn.ModuleList(torch.compile(block, **options) for block in model.blocks)
    return model


@pytest.mark.parametrize("attach_first", [True, False])
@pytest.mark.parametrize("how", ["wrapper", "in place", "forward", "blocks in place", "blocks"])
def test_a_compiled_model_keeps_its_graph_and_gives_its_boundary(out, how, attach_first):
    model, inputs, plain_graphs, graphs = Toy(), toy_inputs(), Graphs(), Graphs()
    torch.compiler.reset()
    eager = model(*inputs)
    expected = _compile(how, copy.deepcopy(model), plain_graphs)(*inputs)
    torch.compiler.reset()
    if attach_first:
        attach(model, out)
    compiled = _compile(how, model, graphs)
    if not attach_first:
        attach(compiled, out)
    results = [compiled(*inputs) for _ in range(2)]
    assert all(torch.equal(result, expected) for result in results) and not torch.equal(expected, eager)
    assert graphs.code == plain_graphs.code
    _, call = events(out)
    inside = ["embed", "blocks.0", "blocks.1"] if "blocks" in how else []
    assert sites(call, "output") == [*inside, "output"] and holds(call, "output", expected)
    assert call.record.compiled == (not inside) and "torch.compile" in call.folder.notes[0]
    assert ("blocks.1.proj", "weight") in weights(call)


def test_a_model_inside_a_compiled_function_makes_the_dump_incomplete(out):
    model, inputs = Toy(), toy_inputs()
    expected = model(*inputs) * 2
    attach(model, out)
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda: model(*inputs) * 2, backend="eager", fullgraph=True)(), expected)
    (gap,) = open_dump(out).gaps
    assert "compiled as part of a larger function" in gap


@pytest.mark.engine
def test_ddp_and_fsdp2_ranks_train_to_the_same_bits(tmp_path):
    path = script(
        tmp_path,
        """
        import os, torch, torch.distributed as dist
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from tests.hooks.support import Toy, toy_inputs

        class Unseen(torch.nn.Module):
            forward = Toy.forward

        def train(captured, sharded):
            torch.manual_seed(0)
            model = toy = Toy()
            if not captured:
                model = Unseen()
                model.embed, model.blocks, model.table = toy.embed, toy.blocks, toy.table
            if sharded:
                policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
                for module in (*model.blocks, model):
                    fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)), mp_policy=policy)
            else:
                model = torch.nn.parallel.DistributedDataParallel(model)
            optimizer, found = torch.optim.AdamW(model.parameters()), []
            for seed in range(2):
                model(*toy_inputs(seed=2 * seed + dist.get_rank())).square().mean().backward()
                optimizer.step()
                found += [t.full_tensor() if sharded else t.clone() for p in model.parameters() for t in (p, p.grad)]
            return found

        dist.init_process_group("gloo")
        for sharded in (False, True):
            assert all(map(torch.equal, train(True, sharded), train(False, sharded)))
        dist.barrier()
        os._exit(0)
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    out = tmp_path / "dump"
    done = cli(
        "dump", "--out", out, "--model=Toy", "--", sys.executable, *torchrun, f"--master-port={free_port()}", path
    )
    assert done.returncode == 0, done.stderr
    calls = events(out)
    assert len(calls) == 8 and all(call.record.held for call in calls)
    assert {(call.folder.process.rank, call.folder.process.world_size) for call in calls} == {(0, 2), (1, 2)}
    assert len({call.folder.process.job for call in calls}) == len({call.layout.model for call in calls}) == 1
    gathered = weights(calls[-1])["blocks.1.proj", "weight"]
    assert (gathered.dtype, gathered.shape) == ("bfloat16", (16, 16))
