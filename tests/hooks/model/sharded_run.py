"""Two ranks train a LoRA SD3 under FSDP1 or ZeRO-3: `sharded_run.py FOLDER STACK`. Each capture is a case."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from paritycheck import attach, detach
from tests.hooks.support import sd3, sd3_inputs


def _fsdp1(model, original):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def own_unit(module, recurse, nonwrapped_numel):
        trained = isinstance(module, torch.nn.Linear) and module.weight.requires_grad
        return recurse or trained or type(module).__name__ == "JointTransformerBlock"

    options = {"auto_wrap_policy": own_unit, "device_id": torch.device("cpu"), "use_orig_params": original}
    model = FullyShardedDataParallel(model, **options)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def _zero3(model):
    import deepspeed

    # Its shared-memory transport would have to be compiled. gloo does the work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return engine, lambda loss: (engine.backward(loss), engine.step())


def _count_collectives():
    return dist.distributed_c10d._get_default_group()._get_sequence_number_for_group()


def _train(folder, stack, rank, case):
    model = sd3()
    if case == "early":
        attach(model, folder / case, side="train")
    model, update = _zero3(model) if stack == "zero3" else _fsdp1(model, stack == "fsdp1-original")
    if case in ("late", "half"):
        attach(model, folder / case, side="train", rows=0.5 if case == "half" else 1, values="sample")
    before, losses = _count_collectives(), []
    for step in range(4):
        loss = model(**sd3_inputs(batch=1, seed=2 * step + rank)).sample.square().mean()
        update(loss)
        losses.append(loss.item())
    detach()
    return losses, _count_collectives() - before


def _rank(folder, stack, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    results = {case: _train(folder, stack, rank, case) for case in ("plain", "early", "late", "half")}
    (folder / f"rank-{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    sd3()
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(Path(sys.argv[1]), sys.argv[2], rank)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(300)
        each.kill()
    sys.exit(any(each.exitcode != 0 for each in ranks))
