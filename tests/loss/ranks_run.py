"""Two ranks train the lab's DiT: `ranks_run.py FOLDER STACK[:FAULT]...`. Each case is captured in FOLDER/CASE."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import paritycheck
from tests.loss import lab


def wrap(model, stack):
    if stack == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=True)
    if stack in ("fsdp2", "hsdp"):
        shape = (2,) if stack == "fsdp2" else (2, 1)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
    if stack.startswith("fsdp1"):
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([lab.Block]),
            device_id=torch.device("cpu"),
            use_orig_params=stack == "fsdp1-original",
            sharding_strategy=ShardingStrategy.NO_SHARD if stack == "fsdp1-whole" else None,
        )
    return model


def with_zero(model, optimizer, stage, scale):
    import deepspeed

    # Its shared-memory transport would have to be compiled. gloo does the work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": lab.STEPS, "zero_optimization": zero}
    config |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def update(model, optimizer, losses):
        for loss in losses:
            engine.backward(loss * lab.STEPS * scale)
            engine.step()

    return engine, update


@contextlib.contextmanager
def without_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def clip(model):
    if isinstance(model, FullyShardedDataParallel):
        model.clip_grad_norm_(1e-3)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)


def train(case, rank, out):
    stack, _, fault = case.partition(":")
    options = lab.Options(fault=fault, taps="rollout", epochs=1 + (fault in ("local-sgd", "accumulated", "never-zero")))
    model = bare = lab.build(options)
    if out:
        paritycheck.attach(model, out, taps=[lab.TAP])
    model = wrap(model, stack)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + rank * (fault == "rates")))
    scale = {"summed": 2, "nan": float("nan")}.get(fault, 1)
    unsynced = {"no-sync": lab.STEPS, "accumulated": lab.STEPS - 1}.get(fault, 0)

    def update(model, optimizer, losses):
        for index in range(lab.STEPS):
            if fault == "zero-inside":
                optimizer.zero_grad()
            with without_sync(model) if index < unsynced else contextlib.nullcontext():
                (next(losses) * scale).backward()
            if fault == "clip-inside":
                clip(model)
        for weight in bare.parameters() if fault == "by-hand" else ():
            dist.all_reduce(weight.grad.div_(2))
        if fault in ("accumulated", "by-hand"):
            clip(model)
        optimizer.step()
        if fault != "never-zero":
            optimizer.zero_grad()
        for weight in bare.parameters() if fault == "local-sgd" else ():
            dist.all_reduce(weight.data.div_(2))

    if stack.startswith("zero"):
        model, update = with_zero(model, optimizer, int(stack[-1]), scale)
    group = dist.distributed_c10d._get_default_group()
    before = group._get_sequence_number_for_group()
    lab.train(bare if fault == "bypassed" else model, options, update, optimizer, seed=rank)
    paritycheck.detach()
    return group._get_sequence_number_for_group() - before


def run_rank(folder, cases, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for case in cases:
        collectives = train(case, rank, folder / case)
        assert case.partition(":")[2] not in ("", "accumulated") or collectives == train(case, rank, None)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(Path(sys.argv[1]), sys.argv[2:], rank)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(300)
        each.kill()
    sys.exit(any(each.exitcode != 0 for each in ranks))
