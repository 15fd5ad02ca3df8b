"""What a default dump of a real model holds, counted on the meta device: python -m benchmarks.real_size.

The tensors' shapes are those of a real forward, and the sample and the budget are the capture's own. No byte is made.
"""

import math
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from paritycheck.dump.budget import Budget
from paritycheck.dump.fingerprints import SKETCH_SIZE, key_fraction
from paritycheck.dump.schema import Side
from paritycheck.dump.tokens import SKETCH_ELEMENTS, grid_of, stored_size
from paritycheck.dump.writer import Shelf, Writer
from paritycheck.hooks.boot.settings import DEFAULT_BUDGET
from paritycheck.hooks.capture.sample import MOST_LATENTS, Sample

RANKS, STEPS, BRANCHES = 8, 10, 2
# The steps that draw noise, and are trained.
TRAINED = (1, 2, 3)
# In fp32: the latent, the guided output, the mean and the next latent.
STEP_TENSORS = 4
LORA_RANK = 64


@dataclass(frozen=True)
class Row:
    """In bytes."""

    weights: int
    adapter: int
    modules: int
    whole: int
    tokens: int
    # Its digests and sketches.
    always: int
    # The DiT's latent or its output, and its text.
    latent: int
    text: int


def _models() -> Iterator[tuple[str, int, Any, dict[str, Any]]]:
    """A title, the samples of each engine, the model and its inputs."""
    import diffusers
    import torch

    def given(latent: tuple[int, ...], text: tuple[int, ...]) -> dict[str, Any]:
        shapes = {"hidden_states": latent, "encoder_hidden_states": text, "timestep": ()}
        return {name: torch.empty(1, *shape) for name, shape in shapes.items()}

    sizes = {"num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 96, "qk_norm": "rms_norm"}
    sd3 = diffusers.SD3Transformer2DModel(num_layers=24, dual_attention_layers=tuple(range(13)), **sizes)
    pooled = {"pooled_projections": torch.empty(1, 2048)}
    yield "SD3.5-medium, 1,024 pixels", 4, sd3, given((16, 128, 128), (333, 4096)) | pooled
    qwen = diffusers.QwenImageTransformer2DModel()
    yield "Qwen-Image, 1,024 pixels", 4, qwen, given((4096, 64), (128, 3584)) | {"img_shapes": [[(1, 64, 64)]]}
    yield "Wan 14B, 81 frames at 480p", 1, diffusers.WanTransformer3DModel(), given((16, 21, 60, 104), (512, 4096))


def _is_whole_view(tensor: Any) -> bool:
    return tensor._base is not None and tensor.is_contiguous() and tensor.numel() == tensor._base.numel()


def count(model: Any, inputs: dict[str, Any]) -> Row:
    import torch

    from paritycheck.hooks.tensors.nested import named_tensors

    seen: dict[int, Any] = {}
    outputs: list[Any] = []

    def hook(module: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs.extend(tensor for _, tensor in named_tensors("", result))
        seen.update((id(tensor), tensor) for _, tensor in named_tensors("", [args, kwargs, result]))

    inner = [*model.modules()][1:]
    for module in inner:
        module.register_forward_hook(hook, with_kwargs=True)
    with torch.no_grad():
        model(**inputs)
    # A view with all of another tensor's bytes has its digest, and is stored once.
    bases = {id(one._base if _is_whole_view(one) else one): one for one in seen.values() if one.is_floating_point()}
    latent, floats = inputs["hidden_states"], bases.values()
    layers = [one for name, one in model.named_modules() if ".attn" in name and isinstance(one, torch.nn.Linear)]
    return Row(
        weights=sum(one.nbytes for one in model.parameters()),
        adapter=sum(4 * LORA_RANK * (one.in_features + one.out_features) for one in layers),
        modules=len(inner),
        whole=sum(one.nbytes for one in floats),
        tokens=sum(stored_size(grid_of(tuple(one.shape), tuple(latent.shape)), one.itemsize) for one in floats),
        always=4 * SKETCH_SIZE + 8 * (len(seen) + len(outputs)) + SKETCH_ELEMENTS * sum(t.itemsize for t in outputs),
        latent=latent.nbytes,
        text=inputs["encoder_hidden_states"].nbytes,
    )


class Process:
    """One rank, which also stands for its own writer."""

    def __init__(self, root: Path, side: Side, row: Row) -> None:
        self.budget, self.row, self.ranks = Budget(root, "host", DEFAULT_BUDGET), row, RANKS if side == "train" else 1
        if side == "train":
            self.budget.trains()
        self.sample = Sample(cast(Writer, self), MOST_LATENTS["boundary"])
        self.sampled: set[int] = set()
        self.written = self.thinned = 0
        self._spend(BRANCHES * row.text)

    def _spend(self, size: int) -> None:
        self.budget.spend(size)
        self.written += size

    def clear(self, shelf: Shelf) -> None:
        self.sampled.discard(shelf.key)
        self._spend(-shelf.size)

    def step(self, step: int, key: int) -> None:
        row, size = self.row, BRANCHES * self.row.always
        (shelf,) = self.sample.choose(1, [(step, key)], self.budget, self.ranks, row.modules)
        if shelf and BRANCHES * row.tokens <= self.budget.room_for_values:
            self.sampled.add(key)
            shelf.size = BRANCHES * row.tokens
            size += shelf.size
        values = row.latent * (1 + BRANCHES + 2 * STEP_TENSORS)
        if (shelf or key_fraction(key) < self.budget.value_fraction) and size + values <= self.budget.room_for_values:
            size += values
        else:
            self.thinned += 1
        self._spend(size)
        self.sample.stepped(noisy=step in TRAINED)


def one_rollout(row: Row, samples: int, seed: int) -> tuple[int, int, int, bool]:
    """The dump's bytes, the latents with tokens on both sides, the steps without values, and whether sketches ended."""
    chance = random.Random(seed)
    keys = [[[chance.getrandbits(64) for _ in range(RANKS)] for _ in range(STEPS)] for _ in range(samples)]
    with tempfile.TemporaryDirectory(prefix="paritycheck-") as folder:
        engines = [Process(Path(folder), "rollout", row) for _ in range(RANKS)]
        engines[0].budget.spend(row.adapter, "weights")
        for sample in keys:
            for step, own in enumerate(sample):
                for engine, key in zip(engines, own, strict=True):
                    engine.step(step, key)
        trainers = [Process(Path(folder), "train", row) for _ in range(RANKS)]
        trained = [(step, key) for sample in keys for step in TRAINED for key in sample[step]]
        chance.shuffle(trained)
        for number, (step, key) in enumerate(trained):
            trainers[number % RANKS].step(step, key)
        both = {key for one in engines for key in one.sampled} & {key for one in trainers for key in one.sampled}
        ranks = [*engines, *trainers]
        capped = not all(one.budget.keeps_sketches for one in ranks)
        return row.adapter + sum(one.written for one in ranks), len(both), sum(one.thinned for one in ranks), capped


def rows() -> list[tuple[str, ...]]:
    return [*table()]


def table() -> Iterator[tuple[str, ...]]:
    import torch

    from paritycheck.hooks.tensors.device import PINNED_BLOCK, PINNED_BLOCKS

    yield (
        *("Model", "Weights", "A row, whole", "Its tokens", "Its sketches", "Samples"),
        *("Dump", "Latents to replay", "Steps without values", "Pinned"),
    )
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta"):
        counted = [(title, samples, count(model, inputs)) for title, samples, model, inputs in _models()]
    for title, samples, row in counted:
        sizes, shared, thinned, capped = zip(*(one_rollout(row, samples, seed) for seed in range(20)), strict=True)
        yield (
            *(title, f"{row.weights / 2**30:.1f} GiB", f"{row.whole / 2**30:.0f} GiB", f"{row.tokens / 2**20:.0f} MiB"),
            *(f"{math.ceil(row.always / 1024)} KiB", str(RANKS * samples)),
            f"{max(sizes) / 2**30:.1f} GiB" + ", over the budget" * any(capped),
            *(
                f"{min(shared)} to {max(shared)}",
                str(max(thinned)),
                f"{PINNED_BLOCK * PINNED_BLOCKS >> 20} MiB at most",
            ),
        )


if __name__ == "__main__":
    for cells in table():
        print(f"| {' | '.join(cells)} |")
