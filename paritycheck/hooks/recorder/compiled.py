"""Record a compiled DiT from outside, so that its graph stays as it is."""

import functools
from types import ModuleType
from typing import Any

import torch

from paritycheck.hooks.capture.current import guarded
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.recorder.calls import active_calls, record
from paritycheck.hooks.recorder.modules import Forward
from paritycheck.hooks.tensors.nested import ancestry

# Wrappers that pass their arguments on unchanged, and the attribute that holds what they wrap.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DeepSpeedEngine": "module",
    "AveragedModel": "module",
    "PeftModel": "base_model",
    "BaseTuner": "model",
}


def _wrapped(model: Any) -> Any:
    names = ancestry(type(model)) & _WRAPPERS.keys()
    return getattr(model, _WRAPPERS[min(names)]) if names else None


def unwrap(model: Any) -> Any:
    while (inner := _wrapped(model)) is not None:
        model = inner
    return model


def around(wrapper: Any, compiled: Forward) -> Forward:
    """`compiled` runs `wrapper`, which may or may not be a DiT."""
    calls = active_calls()
    if calls is None or hasattr(compiled, "_paritycheck_boundary"):
        return compiled
    if not (unwrap(wrapper) in calls.models.instances or calls.trials.is_open(unwrap(wrapper))):
        return compiled

    @functools.wraps(compiled)
    def boundary(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._dynamo.config.disable:
            return compiled(*args, **kwargs)
        return record(unwrap(wrapper), compiled, args, kwargs, compiled=True)

    boundary._paritycheck_boundary = True  # type: ignore[attr-defined]
    return boundary


def cover(model: Any) -> None:
    """Take in what was compiled before the DiT was known."""
    while True:
        own = vars(model)
        for entry in ("forward", "_compiled_call_impl"):
            if hasattr(own.get(entry), "_torchdynamo_orig_callable"):
                own[entry] = around(model, own[entry])
        if (model := _wrapped(model)) is None:
            return


@guarded
def _patch_optimized_module(patches: Patches, eval_frame: ModuleType) -> None:
    initialize = eval_frame.OptimizedModule._initialize

    @functools.wraps(initialize)
    def _initialize(self: Any) -> None:
        initialize(self)
        self.forward = around(self._orig_mod, self.forward)

    patches.patch(eval_frame.OptimizedModule, "_initialize", _initialize)


def install(patches: Patches) -> None:
    """Cover torch.compile(model), model.compile() and torch.compile(model.forward)."""
    patches.imports.when_imported("torch._dynamo.eval_frame", functools.partial(_patch_optimized_module, patches))
    torch_compile = torch.compile

    @functools.wraps(torch_compile)
    def compile(model: Any = None, **options: Any) -> Any:
        result = torch_compile(model, **options)
        owner = getattr(model, "__self__", None)
        is_forward = getattr(model, "__name__", "") in ("forward", "_call_impl", "_wrapped_call_impl")
        return (
            around(owner, result)
            if isinstance(owner, torch.nn.Module) and is_forward and result is not model
            else result
        )

    patches.patch(torch, "compile", compile)
