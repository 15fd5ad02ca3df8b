"""One rank of the trainer, under torchrun: `-m paritycheck.paired.trainer.rank MAILBOX`."""

import atexit
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

from paritycheck.errors import InputError
from paritycheck.paired.children import end_with_parent
from paritycheck.paired.mailbox import START, TrainerStart, post, receive
from paritycheck.paired.recipe.model import dit_names, read_index
from paritycheck.paired.recipe.schema import Recipe
from paritycheck.paired.trainer.policy_model import adapter_weights, load_dit
from paritycheck.paired.trainer.updates import Trainer, train_on

_TRAIN_TIMESTEPS = 1000


def main(mailbox: Path) -> None:
    end_with_parent(mailbox)
    start = receive(mailbox / START, TrainerStart)
    recipe = start.recipe
    device = _join(recipe)
    trainer = _load(recipe, receive(Path(start.model_message), str), device)
    first = dist.get_rank() == 0
    for index in range(recipe.rollout.count):
        paths = {name: str(mailbox / f"{name}-{index}.safetensors") for name in trainer.dits}
        with torch.no_grad():
            adapters = {name: adapter_weights(dit) for name, dit in trainer.dits.items()}
        if first:
            for name, weights in adapters.items():
                save_file(weights, paths[name])
            post(mailbox / f"adapters-{index}", paths)
        samples = torch.load(receive(mailbox / f"rollout-{index}", str), map_location=device, weights_only=True)
        metrics = list(train_on(trainer, samples, index))
        if first:
            post(mailbox / f"metrics-{index}", metrics)
    _leave(mailbox)


def _join(recipe: Recipe) -> torch.device:
    torch.set_num_threads(recipe.train.threads)
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) < recipe.train.ranks:
        raise InputError(f"Each rank needs its own GPU. Use --set train.ranks={count}, or --set device=cpu.")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    dist.init_process_group("nccl", device_id=device)
    return device


def _load(recipe: Recipe, model: str, device: torch.device) -> Trainer:
    folder = Path(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(recipe.seed)
    dits = {name: load_dit(recipe, folder, name, mesh) for name in dit_names(folder)}
    boundary = read_index(folder)["boundary_ratio"] * _TRAIN_TIMESTEPS if len(dits) > 1 else None
    weights = [weight for dit in dits.values() for weight in dit.model.parameters() if weight.requires_grad]
    return Trainer(recipe, dits, boundary, torch.optim.AdamW(weights, lr=recipe.train.learning_rate))


def _leave(mailbox: Path) -> None:
    """Gloo's threads can abort a process that tears them down, so the ranks meet on disk and skip the teardown."""
    post(mailbox / f"left-{dist.get_rank()}", True)
    for rank in range(dist.get_world_size()):
        receive(mailbox / f"left-{rank}", bool)
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
