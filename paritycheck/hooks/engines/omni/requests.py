"""Hooks on vLLM-Omni's worker and pipelines: which request, branch and step they are at."""

import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from paritycheck.dump.engines import VLLM_OMNI
from paritycheck.hooks.capture.current import current, guarded, guards_steps, note
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.engines.omni.context import DIFFUSION, Context, moved, parallel
from paritycheck.hooks.engines.protocol import row_fraction
from paritycheck.hooks.engines.workers import watch_worker
from paritycheck.hooks.tensors.nested import qualified
from paritycheck.hooks.tensors.sheet import Sheet
from paritycheck.hooks.tensors.signature import Signature
from paritycheck.hooks.tensors.steps import add_tensors, open_step, write_step

# The runner's ways to serve requests, and how each one's first argument gives their ids.
_SERVING: dict[str, Callable[[Any], list[str]]] = {
    "execute_model": lambda request: [request.request_id],
    "execute_model_batch": lambda scheduled: scheduled.scheduled_request_ids,
    "execute_stepwise": lambda scheduled: scheduled.scheduled_request_ids,
    "profile_run": lambda requests: [request.request_id for request in requests],
}
_BRANCHES = ("positive", "negative")


class RequestHooks:
    def __init__(self, patches: Patches, context: Context) -> None:
        self._patches, self._context = patches, context

    def install(self) -> None:
        watch_worker(self._patches, VLLM_OMNI, f"{DIFFUSION}.worker.diffusion_worker", "DiffusionWorker", moved)
        self._patches.imports.when_imported(f"{DIFFUSION}.worker.diffusion_model_runner", self._hook_runner)
        self._patches.imports.when_imported(f"{DIFFUSION}.distributed.cfg_parallel", self._hook_pipelines)

    @guarded
    def _hook_runner(self, module: ModuleType) -> None:
        runner = getattr(module, "DiffusionModelRunner", None)
        for name in _SERVING:
            if hasattr(runner, name):
                self._hook(runner, name, functools.partial(self._serving, name))

    def _hook(self, cls: Any, name: str, wrap: Callable[[Signature, Any], Any]) -> None:
        self._patches.hook(cls, name, functools.partial(wrap, Signature.of(getattr(cls, name), skip=1)))

    def _serving(self, name: str, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        @guarded
        def begin(runner: Any, args: Any, kwargs: Any) -> None:
            ids = _SERVING[name](next(iter(signature.bind(args, kwargs).values())))
            self._context.begin(tuple(ids), runner.pipeline, stepwise=name == "execute_stepwise")

        @functools.wraps(original)
        def serve(runner: Any, *args: Any, **kwargs: Any) -> Any:
            if self._context.serving:
                return original(runner, *args, **kwargs)
            begin(runner, args, kwargs)
            try:
                return original(runner, *args, **kwargs)
            finally:
                self._context.end()

        return serve

    @guarded
    def _hook_pipelines(self, module: ModuleType) -> None:
        mixin = getattr(module, "CFGParallelMixin", None)
        for name, hook in (("predict_noise_maybe_with_cfg", self._predicting), ("scheduler_step", self._stepping)):
            if hasattr(mixin, name):
                self._hook(mixin, name, hook)

    def _predicting(self, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def predict(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(args, kwargs)
            scale = given.get("true_cfg_scale") if given.get("do_true_cfg") else 1.0
            self._context.guidance_scale = float(scale) if isinstance(scale, int | float) else None
            if not given.get("do_true_cfg") or "predict_noise" in vars(pipeline):
                return original(pipeline, *args, **kwargs)
            # A pipeline's own class may define this method, so the wrapper goes on the instance.
            vars(pipeline)["predict_noise"] = self._naming_branches(pipeline.predict_noise)
            try:
                return original(pipeline, *args, **kwargs)
            finally:
                del vars(pipeline)["predict_noise"]
                self._context.branch = None

        return predict

    def _naming_branches(self, predict_noise: Callable[..., Any]) -> Callable[..., Any]:
        """The positive branch runs first, or under CFG parallelism on the first rank."""
        turns = itertools.count(parallel().get("cfg", (0, 1))[0])

        def branch(*args: Any, **kwargs: Any) -> Any:
            self._context.branch = _BRANCHES[min(next(turns), 1)]
            return predict_noise(*args, **kwargs)

        return branch

    def _stepping(self, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(args, kwargs)
            scheduler = given.get("per_request_scheduler") or getattr(pipeline, "scheduler", None)
            opened = self._open_step(scheduler, given.get("latents"), given.get("noise_pred"))
            following = original(pipeline, *args, **kwargs)
            if opened:
                self._write_step(*opened, scheduler, following)
            return following

        return step

    @guards_steps
    def _open_step(self, scheduler: Any, sample: Any, guided: Any) -> tuple[Sheet, int] | None:
        sink = current()
        if sink is None or not (isinstance(sample, Tensor) and isinstance(guided, Tensor) and sink.has_room()):
            return None
        sink.settle(sample.device, row_fraction(sink.settings.rows, parallel()))
        sheet = open_step(sink, len(sample), sample, sink.process.row_fraction)
        add_tensors(sheet, {"sample": sample, "model_output": guided})
        sigmas, index = getattr(scheduler, "sigmas", None), self._context.step()
        if isinstance(sigmas, Tensor) and index is not None and index + 1 < len(sigmas):
            add_tensors(sheet, {"sigma": sigmas[index], "sigma_next": sigmas[index + 1], "sigmas": sigmas})
        return sheet, sink.writer.seq

    @guards_steps
    def _write_step(self, sheet: Sheet, seq: int, scheduler: Any, following: Any) -> None:
        """Where the scheduler's own function is tapped, its record has been written by now, and says more."""
        if sheet.sink.writer.seq != seq:
            return
        function, fields = f"{qualified(type(scheduler))}.step", self._context.circumstances()
        if not fields.get("warm_up"):
            note(
                f"vLLM-Omni stepped with {function}, whose mean, noise and log-prob were not seen. "
                "If it draws noise, name the function that does so with --tap."
            )
        add_tensors(sheet, {"prev_sample": following})
        settings = {} if (scale := self._context.guidance_scale) is None else {"guidance_scale": scale}
        side = sheet.sink.settings.side or "rollout"
        write_step(sheet, function, dict(settings), parallel(), side=side, drew=True, **fields)
