"""MiniMax H3 in sglang, which has a loop and a step of its own, and takes its latents inside one packed sequence."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from paritycheck.dump.schema import Scalar
from paritycheck.hooks.capture.current import current, guarded, guards_steps
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import STEPS
from paritycheck.hooks.engines.protocol import row_fraction
from paritycheck.hooks.engines.sglang.context import RUNTIME, Context, moved, parallel
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.signature import Signature
from paritycheck.hooks.tensors.steps import add_tensors, open_step, write_step

_MODULE = f"{RUNTIME}.pipelines_core.stages.model_specific_stages.minimax_h3.minimax_h3_rollout"
_STEP = "minimax_h3_rollout_update_video_target"
_STEP_ARGUMENTS = {"video_target", "velocity", "sigma_curr", "sigma_next", "batch", "loop_step_index"}
# Each stream's name in diffusers, with the engine's packed sequence and the stream's places in it.
_STREAMS = {"hidden_states": ("x", "img_pos_info"), "audio_hidden_states": ("audio_x", "audio_pos_info")}


class _Draw(TorchFunctionMode):
    """The step returns neither its mean nor its spread, so they are read where it adds noise * std to the mean."""

    def __init__(self) -> None:
        super().__init__()
        self.noise = self.std = self.scaled = self.mean = self.drawn = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        if name in ("randn", "randn_like"):
            self.noise = result
        elif self.mean is None and len(args) == 2:
            for one, other in (args, args[::-1]):
                if name == "mul" and one is self.noise:
                    self.std, self.scaled = other, result
                elif name == "add" and one is self.scaled:
                    self.mean, self.drawn = other, result
        return result


class Minimax:
    def __init__(self, patches: Patches, context: Context) -> None:
        self._patches, self._context = patches, context
        # The engine refines a prompt once for all steps. This has the prompt that each result was made from.
        self._prompts = WeakIdKeyDictionary()
        self._in_step = False

    def install(self) -> None:
        self._patches.imports.when_imported(_MODULE, self._hook_step)

    def watch_class(self, cls: type) -> None:
        if not hasattr(getattr(cls, "refine_prompt_embeds", None), "_paritycheck"):
            self._patches.hook(cls, "refine_prompt_embeds", self._refining)

    def _refining(self, original: Callable[..., Any]) -> Callable[..., Any]:
        signature = Signature.of(original, skip=1)

        @functools.wraps(original)
        def refine_prompt_embeds(model: Any, *args: Any, **kwargs: Any) -> Any:
            refined = original(model, *args, **kwargs)
            self._remember(refined, signature.bind(args, kwargs))
            return refined

        refine_prompt_embeds._paritycheck = True  # type: ignore[attr-defined]
        return refine_prompt_embeds

    @guarded
    def _remember(self, refined: Tensor, arguments: dict[str, Any]) -> None:
        if refined is not (prompt := next(iter(arguments.values()))):
            self._prompts[refined] = prompt

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The streams, the timesteps and the prompt as a trainer's model takes them, before the rest."""
        if not {"unique_timesteps", "prompt_embeds", *(n for pair in _STREAMS.values() for n in pair)} <= given.keys():
            return given
        rest, found = dict(given), {}
        with unobserved():
            for name, (packed, info) in _STREAMS.items():
                places = rest[info]["position_ids"] if isinstance(rest[info], dict) else rest[info].position_ids
                sequence = rest.pop(packed).detach()
                found[name] = sequence.index_select(1, places.reshape(-1).to(sequence.device))
            if rest.get("refined_prompt_embeds_length") is None:
                found["encoder_hidden_states"] = rest.pop("prompt_embeds")
            elif rest["prompt_embeds"] in self._prompts:
                found["encoder_hidden_states"] = self._prompts[rest["prompt_embeds"]]
        return found | {"timestep": rest.pop("unique_timesteps")} | rest

    @guards_steps
    def _hook_step(self, module: ModuleType) -> None:
        signature = Signature.of(getattr(module, _STEP, object))
        if not signature.order.keys() >= _STEP_ARGUMENTS:
            moved(_STEP, STEPS)
            return
        self._patches.hook(module, _STEP, functools.partial(self._stepping, signature))
        self._context.steps_hooked = True

    def _stepping(self, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if self._in_step or current() is None:
                return original(*args, **kwargs)
            self._in_step = True
            try:
                with _Draw() as draw:
                    result = original(*args, **kwargs)
            finally:
                self._in_step = False
            self._write(signature.bind(args, kwargs), draw, result)
            return result

        return step

    @guards_steps
    def _write(self, arguments: dict[str, Any], draw: _Draw, result: Any) -> None:
        if (sink := current()) is None or not sink.has_room():
            return
        if draw.noise is not None and draw.mean is None:
            moved("the mean of H3's step", STEPS)
            return
        batch, index, (stored, total, count) = arguments["batch"], arguments["loop_step_index"], result[:3]
        mean, std, drawn = (stored, 0.0, stored) if draw.noise is None else (draw.mean, draw.std, draw.drawn)
        with unobserved():
            # The step takes one sample, with no batch axis, and turns the model's velocity round.
            rows = {"sample": arguments["video_target"], "model_output": -arguments["velocity"], "mean": mean}
            rows = {name: value[None] for name, value in (rows | {"drawn": drawn, "prev_sample": stored}).items()}
            numbers = {"sigma": arguments["sigma_curr"], "sigma_next": arguments["sigma_next"], "std": std}
            numbers["log_prob"] = total / count
        sink.settle(stored.device, row_fraction(sink.settings.rows, parallel()))
        sheet = open_step(sink, 1, rows["sample"], sink.process.row_fraction)
        found = rows | numbers
        order = ("sample", "model_output", "sigma", "sigma_next", "mean", "std", "log_prob", "drawn", "prev_sample")
        add_tensors(sheet, {name: found[name] for name in order})
        settings: dict[str, Scalar] = {
            "guidance_scale": 1.0,
            "noise_level": float(getattr(batch, "rollout_noise_level", 0.0)),
            "sde_type": "ode" if draw.noise is None else str(getattr(batch, "rollout_sde_type", "sde")),
            "log_prob_no_const": bool(getattr(batch, "rollout_log_prob_no_const", False)),
        }
        fields = {"side": sink.settings.side or "rollout", "request": self._context.request_of(batch, index)}
        warm_up = bool(getattr(batch, "is_warmup", False))
        write_step(sheet, f"{_MODULE}.{_STEP}", settings, parallel(), step=index, drew=True, warm_up=warm_up, **fields)
