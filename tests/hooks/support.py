"""Small models, and ways to run and read a capture."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from torch import nn

from paritycheck.dump.browse import timeline
from paritycheck.dump.reader import open_dump

ROOT = Path(__file__).parents[2]
PARITYCHECK = Path(sys.executable).with_name("paritycheck")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.proj = nn.Linear(width, width)
        self.drop = nn.Dropout(0.0)

    def forward(self, hidden_states, cond):
        return hidden_states + self.drop(self.proj(self.norm(hidden_states))) * cond


class Toy(nn.Module):
    """A DiT that needs torch alone."""

    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.register_buffer("table", torch.randn(width))

    def forward(self, hidden_states, timestep, scale=1.0):
        cond = timestep.view(-1, 1, 1) * self.table * scale
        hidden_states = self.embed(hidden_states)
        for block in self.blocks:
            hidden_states = block(hidden_states, cond=cond)
        return hidden_states


def toy_inputs(batch=2, seed=0, tokens=24):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, tokens, 16, generator=generator), torch.rand(batch, generator=generator)


def sd3(lora=True):
    from diffusers import SD3Transformer2DModel
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16, "pos_embed_max_size": 8}
    dit = SD3Transformer2DModel(sample_size=8, num_layers=2, joint_attention_dim=12, pooled_projection_dim=8, **sizes)
    config = LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, target_modules=["to_q", "to_out.0"])
    return get_peft_model(dit, config) if lora else dit


def sd3_inputs(batch=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"hidden_states": (16, 8, 8), "encoder_hidden_states": (5, 12), "pooled_projections": (8,), "timestep": ()}
    return {name: torch.randn(batch, *shape, generator=generator) for name, shape in shapes.items()}


def events(out, kind="call"):
    """The records of a capture, which must be whole."""
    dump = open_dump(Path(out))
    assert dump.gaps == []
    return [event for event in timeline(dump) if kind in (None, event.record.kind)]


def sites(event, role=None):
    return [slot.site for slot in event.layout.slots if role in (None, slot.role)]


def weights(event):
    return {(weight.module, weight.name): weight for weight in event.folder.weights(event.record.weights)}


def holds(event, site, tensor):
    """Whether the site's stored values are the tensor's bits."""
    rows = [event.site(row, site).load() for row in range(len(event.digests))]
    return np.concatenate(rows).tobytes() == tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


def environment(**extra):
    path = os.pathsep.join([str(ROOT / "tests/stack/loopback"), str(ROOT)])
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | extra


def script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def cli(*arguments, cwd=None, **extra):
    command = [PARITYCHECK, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**extra), capture_output=True, text=True, timeout=600)
