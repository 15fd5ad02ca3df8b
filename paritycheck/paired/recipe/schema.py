"""The keys of a recipe. docs/recipes.md describes each."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

FORMAT_VERSION = 2

Dtype = Literal["fp32", "bf16", "fp16"]
InputRule = Literal["none", "default", "fp32", "bf16", "fp16"]
Few = Annotated[int, Meta(ge=1, le=1024)]
Pixels = Annotated[int, Meta(ge=16, le=16384, multiple_of=16)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]


class Policy(Struct, frozen=True, kw_only=True):
    latents: InputRule = "none"
    cond: InputRule = "none"
    timestep: InputRule = "none"


class Lora(Struct, frozen=True, kw_only=True):
    rank: Few = 32
    # Unlike the rank, so that a lost scale shows.
    alpha: Annotated[int, Meta(ge=1, le=65536)] = 64
    init: Literal["gaussian", "kaiming"] = "gaussian"
    targets: Annotated[tuple[str, ...], Meta(min_length=1)] = (
        *("to_q", "to_k", "to_v", "to_out.0"),
        *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
    )
    sync: Literal["dynamic", "merge"] = "dynamic"
    merge_dtype: Literal["fp32", "default"] = "fp32"


class Rollout(Struct, frozen=True, kw_only=True):
    count: Few = 2
    prompts: Annotated[tuple[str, ...], Meta(min_length=1, max_length=1024)] = ("a red cube", "a sign that says open")
    negative_prompt: str = ""
    group_size: Annotated[int, Meta(ge=2, le=1024)] = 2
    height: Pixels = 64
    width: Pixels = 64
    frames: Few = 1
    steps: Annotated[int, Meta(ge=2, le=1000)] = 10
    guidance_scale: Annotated[float, Meta(ge=1, le=1000)] = 4.5
    sde_type: Literal["sde", "cps"] = "sde"
    noise_level: Positive = 0.7
    sde_steps: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)] = (3,)
    reward: str = "jpeg-size"
    args: dict[str, Any] = {}

    @property
    def samples(self) -> int:
        return len(self.prompts) * self.group_size


class EngineSettings(Struct, frozen=True, kw_only=True):
    name: Literal["sglang", "vllm-omni"] = "sglang"
    # Empty leaves them to sglang.
    text_encoder_precisions: tuple[Dtype, ...] = ()
    tp_size: Few = 1
    ulysses_degree: Few = 1
    cfg_parallel: bool = False
    threads: Few = 1
    model_id: str = ""
    plugin: str = ""
    args: dict[str, Any] = {}

    @property
    def workers(self) -> int:
        return self.tp_size * self.ulysses_degree * (2 if self.cfg_parallel else 1)


class Train(Struct, frozen=True, kw_only=True):
    ranks: Few = 2
    threads: Few = 1
    micro_batch: Few = 1
    cfg: Literal["split", "joint"] = "split"
    updates: Few = 1
    # One step of Adam moves B by this much, which has to survive a bf16 weight's rounding.
    learning_rate: Positive = 2e-3
    clip_range: Positive = 1e-4
    max_grad_norm: Positive = 1.0
    match_rounding: bool = True
    gradient_checkpointing: bool = True
    master_dtype: Dtype = "fp32"
    reduce_dtype: Dtype = "fp32"
    gather: dict[str, Literal["default", "fp32", "bf16", "fp16"]] = {}
    plugin: str = ""


class Recipe(Struct, frozen=True, kw_only=True):
    format: Literal[2] = 2
    family: str = "sd3"
    # Empty for a small random pipeline, whose DiT `random_dit` can resize.
    model: str = ""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    dtype: Dtype = "fp16"
    autocast: bool = True
    device: Literal["auto", "cpu"] = "auto"
    random_dit: dict[str, Any] = {}
    policy: Policy = Policy()
    lora: Lora = Lora()
    rollout: Rollout = Rollout()
    engine: EngineSettings = EngineSettings()
    train: Train = Train()
