"""What the built-in run adds to sglang's workers. In any other process this plugin does nothing."""

import os
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_STAGE = "sglang.multimodal_gen.runtime.pipelines_core.stages.denoising.DenoisingStage.__init__"
_NORMS = "sglang.multimodal_gen.runtime.layers.layernorm"
# Names the engine's mailbox.
ENGINE_VARIABLE = "PARITYCHECK_PAIRED_ENGINE"


def register() -> None:
    if ENGINE_VARIABLE not in os.environ:
        return
    from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry
    from sglang.srt.plugins.hook_registry import HookType

    # sglang swallows a plugin's errors, but not a stage's; so the work waits until the stage is built.
    HookRegistry.register(_STAGE, _after_stage, HookType.AFTER)
    if find_spec("sgl_kernel") is None:
        for layer in ("_NormScaleShift", "_ScaleResidualNormScaleShift"):
            HookRegistry.register(f"{_NORMS}.{layer}.forward_cpu", _in_torch, HookType.AROUND)


def _after_stage(result: None, stage: Any, *args: Any, **kwargs: Any) -> None:
    plugin = _prepare_worker()
    for dit in (stage.transformer, stage.transformer_2):
        if plugin and dit is not None:
            plugin(dit)


@cache
def _prepare_worker() -> Callable[[Any], None] | None:
    from paritycheck.paired.mailbox import START, EngineStart, receive
    from paritycheck.paired.recipe.model import replay_of

    recipe = receive(Path(os.environ[ENGINE_VARIABLE]) / START, EngineStart).recipe
    if prepare := replay_of(recipe).prepare_engine:
        prepare()
    return pkgutil.resolve_name(recipe.engine.plugin) if recipe.engine.plugin else None


def _in_torch(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    _switch_to_torch(type(layer).__name__)
    return layer.forward_native(*args, **kwargs)


@cache
def _switch_to_torch(layer_class: str) -> None:
    from sglang.kernels.ops.diffusion.common.fallback_torch import fuse_scale_shift_kernel_native
    from sglang.multimodal_gen.runtime.layers import layernorm

    from paritycheck.hooks.capture.current import note

    layernorm.fuse_scale_shift_kernel = fuse_scale_shift_kernel_native
    note(f"sgl_kernel is not installed, so the engine's {layer_class} ran on sglang's own torch fallback.")
