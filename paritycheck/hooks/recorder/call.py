"""What is recorded of one forward of a DiT."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paritycheck.dump import sites
from paritycheck.dump.schema import FROM_NUMBER, Shape
from paritycheck.hooks.boot.labels import CURRENT_LABEL
from paritycheck.hooks.capture import process
from paritycheck.hooks.capture.current import fail, guarded, note
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.engines.protocol import Engine, Parallel, row_fraction
from paritycheck.hooks.frameworks.taps import Taps
from paritycheck.hooks.loss.watch import LossWatch
from paritycheck.hooks.model.registry import Instance, Models
from paritycheck.hooks.model.tree import Node, Tree
from paritycheck.hooks.model.versions import Weighing, fingerprint
from paritycheck.hooks.recorder.boundary import Boundary, Named
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.nested import dtype_name, named_scalars, named_tensors
from paritycheck.hooks.tensors.sheet import Sheet

# What a module's exit needs from its entry: which of its calls this is, and the arguments if it needs them.
Entered = tuple[int, dict[str, Any]]
_FIRST_TIME: Entered = (1, {})


def autocast_dtype(device: torch.device) -> str | None:
    return dtype_name(torch.get_autocast_dtype(device.type)) if torch.is_autocast_enabled(device.type) else None


def _rng_state(device: torch.device) -> list[bytes]:
    with unobserved():
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
        return [state.numpy().tobytes() for state in states]


def _is_stack(value: object) -> bool:
    return type(value) is Tensor and value.ndim > 1


def _heads_first(tensor: Tensor) -> Tensor:
    with unobserved():
        return tensor.detach().transpose(1, 2)


def will_run_again(inputs: list[tuple[str, Tensor]]) -> bool:
    """A reentrant checkpoint calls the model without grad, inside an autograd function, and again in the backward."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function and any(tensor.requires_grad for _, tensor in inputs)


def adapters_of(tree: Tree) -> tuple[str, ...] | None:
    if not tree.adapted:
        return None
    names = {name for adapter in tree.adapted.values() for name in adapter.adapters()}
    return tuple(sorted(names))


def engine_fields(engines: tuple[Engine, ...], cls: type) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for engine in engines:
        own = engine.owns(cls)
        fields |= engine.circumstances(own) | ({"side": "rollout"} if own else {})
    return fields


def parallel_of(engines: tuple[Engine, ...]) -> Parallel:
    return {axis: part for engine in engines for axis, part in engine.parallel().items()}


@dataclass
class Context:
    """What a call is recorded with: the sink, the models, and the observers that hear of a trained pass."""

    sink: Sink
    models: Models
    taps: Taps
    loss: LossWatch | None
    # The state of torch's default generators when the last call ended.
    generators: list[bytes] | None = None


class Call:
    def __init__(
        self,
        context: Context,
        instance: Instance,
        tree: Tree,
        arguments: dict[str, Any],
        boundary: Boundary,
        compiled: bool,
        sketches: Tensor | None,
    ) -> None:
        sink, models = context.sink, context.models
        self._context, self.sink, self.instance, self.tree = context, sink, instance, tree
        self._boundary, latent = boundary, boundary.latent
        self._device = latent.device
        self._parallel = parallel_of(models.engines)
        sink.settle(self._device, row_fraction(sink.settings.rows, self._parallel))
        self._arguments = named_scalars(arguments)
        self._arguments.pop(sites.input_name(boundary.number or ""), None)
        self._shapes: dict[str, tuple[Shape, ...]] = {}
        self._flags = process.flags(self._device)
        for engine in models.engines:
            if engine.owns(tree.root.module.__class__):
                self._flags |= engine.flags(tree.root.module)
        self._fields: dict[str, Any] = engine_fields(models.engines, tree.root.module.__class__)
        self._fields |= {
            "side": instance.side or sink.settings.side or self._fields.get("side"),
            "instance": instance.number,
            "held": bool(instance.optimizers),
            "adapters": adapters_of(tree),
            "autocast": autocast_dtype(self._device),
            "compiled": compiled,
            "learned": boundary.learned,
        }
        if label := CURRENT_LABEL.get():
            self._fields["side" if label in ("rollout", "train") else "label"] = label
        self._checkpointed = will_run_again(boundary.given)
        self._keep = sink.settings.values == "all"
        self._counts: dict[Node, int] = {}
        self._entered: set[str] = set()
        self._taps: dict[str, int] = {}
        # Modules that have returned, and whose forward hooks are still to run.
        self.hooked: dict[Node, Entered] = {}
        self.tracing_ops = False
        trains = self._fields["side"] != "rollout" and (self._fields["held"] or torch.is_grad_enabled())
        if trains or self._fields["held"] or self._fields["side"] == "train":
            sink.budget.trains()
        # Warm-ups and reference passes are never judged. A reference pass reads the weights for the passes after it.
        numbered = not (self._keep or self._fields.get("warm_up"))
        may_sample = numbered and self._fields["adapters"] != ()
        sketches = boundary.sketches() if sketches is None else sketches
        self.sheet = Sheet(sink, boundary.size, latent, sink.process.row_fraction, sketches, may_sample)

        def number() -> int | None:
            return sink.sample.version(instance.number, fingerprint(tree), bool(tree.adapted), trains)

        self._weighing = self.reading = None
        if self.sheet.rows:
            self._weighing = Weighing(
                sink,
                models.weight_facts,
                instance.weighed,
                tree,
                self.sheet.queues,
                request=self._fields.get("request"),
                adapters=self._fields["adapters"],
                compiled=compiled,
                number=number if numbered else None,
            )
            self.reading = self._weighing.reading
            if may_sample and self._weighing.sampled is not None:
                self._sample(self._weighing.sampled)
        self._add_boundary("input", boundary.inputs)
        if self.reading and not compiled:
            self.reading.enter(tree.root)
        self._rng = _rng_state(self._device)
        self._fields["drew_before"] = context.generators not in (None, self._rng)

    def _add_boundary(self, role: str, named: Named) -> None:
        for site, value in named:
            if not isinstance(value, list):
                self.sheet.add(site, role, "", value, True, FROM_NUMBER if site == self._boundary.number else ())
            elif shapes := self.sheet.add_rows(site, role, value):
                self._shapes[site] = shapes

    def _sample(self, version: int) -> None:
        """Choose the rows that keep whole tokens."""
        sheet, sink = self.sheet, self.sink
        # A shard of a sequence has another key and other tokens than the whole, so only its values can be joined.
        if "sp" in self._parallel:
            self._keep = sink.settings.values == "sample"
            return
        timesteps = self._boundary.timesteps()
        rows = [(timesteps[row], sheet.keys[row]) for row in sheet.rows]
        with sink.lock:
            shelves = sink.sample.choose(version, rows, sink.budget, sink.process.world_size, len(self.tree.nodes))
        sheet.sample({row: shelf for row, shelf in zip(sheet.rows, shelves, strict=True) if shelf})

    # These two run for every module, so they catch their own faults, which spares them the frame of `guarded`.

    def enter(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        """Record a module's arguments."""
        try:
            if self.reading:
                self.reading.enter(node)
            if node.owner is not None or self.sink.stopped:
                return None
            count = self._counts[node] = self._counts.get(node, 0) + 1
            if node.shortcut:
                self._entered.add(node.native)
            if node.adapter:
                # diffusers scales adapters for the length of a forward, so this is the time to look.
                node.lora = node.adapter.state()
            if node.transposed:
                args = tuple(map(_heads_first, args))
            if count == 1 and node.first_argument and not kwargs and len(args) == 1 and _is_stack(args[0]):
                self.sheet.add_argument(node.first_argument, node.path, args[0], self._keep)
                return _FIRST_TIME
            arguments = node.signature.bind(args, kwargs)
            if node.recorded:
                self._add_arguments(node.path, count, arguments)
            return count, arguments if node.fused or node.shortcut else {}
        except Exception as error:
            fail(error)
            return None

    def leave(self, node: Node, entered: Entered, result: Any) -> None:
        """Record a module's outputs."""
        try:
            if node.returns_bias and isinstance(result, tuple):
                result = result[0]
            if (node.shortcut and entered[1] and self._add_implied(node, entered, result)) or not node.recorded:
                return
            if node.transposed:
                result = _heads_first(result)
            if node.fused:
                self._add_parts(node, *entered, result)
            elif type(result) is Tensor:
                self.sheet.add(sites.repeated_site(node.path, entered[0]), "output", node.path, result, self._keep)
            else:
                for site, tensor in named_tensors(sites.repeated_site(node.path, entered[0]), result):
                    self.sheet.add(site, "output", node.path, tensor, self._keep)
        except Exception as error:
            fail(error)

    def _add_implied(self, node: Node, entered: Entered, result: Any) -> bool:
        """Record the calls that a fast path stands for, if the module took one."""
        assert node.shortcut is not None
        with unobserved():
            found = node.shortcut(entered[1], result, self._entered)
            calls = None if found is None else list(found)
        for implied in calls or ():
            other = self.tree.by_native[implied.module]
            if implied.arguments is not None:
                self.enter(other, implied.arguments, {})
            self.leave(other, (self._counts.get(other, 1), {}), implied.result)
        return calls is not None

    def _add_arguments(self, path: str, count: int, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            for site, tensor in ((name, value),) if type(value) is Tensor else named_tensors(name, value):
                # A number for each row is kept: it may be the timestep, as the model's own forward has scaled it.
                keep = self._keep or (tensor.ndim < 2 and tensor.numel() <= self.sheet.batch)
                self.sheet.add_argument(sites.argument_site(sites.repeated_site(path, count), site), path, tensor, keep)

    def _add_parts(self, node: Node, count: int, arguments: dict[str, Any], result: Tensor) -> None:
        with unobserved():
            parts = result.detach().split(node.widths(result.shape[-1]), dim=-1)
        for path, part in zip(node.paths, parts, strict=True):
            if path != node.path:
                self._add_arguments(path, count, arguments)
            self.sheet.add(sites.repeated_site(path, count), "output", path, part, self._keep)

    @guarded
    def returned(self, node: Node) -> None:
        """The module's forward is over, and FSDP2 has not yet freed what it gathered."""
        if self.reading:
            self.reading.leave(node)

    def tap(self, name: str, tensor: Tensor) -> None:
        count = self._taps[name] = self._taps.get(name, 0) + 1
        path = sites.tap_site(name)
        self.sheet.add(sites.repeated_site(path, count), "output", path, tensor, keep=True)

    @guarded
    def end_of_forward(self) -> None:
        if self.reading:
            self.reading.finish()
        for node, adapter in self.tree.adapted.items():
            if node not in self._counts:
                node.lora = adapter.state()
        self._context.generators = _rng_state(self._device)
        self._fields["used_rng"] = self._context.generators != self._rng

    @guarded
    def write(self, result: Any) -> None:
        if self.sink.stopped:
            return
        outputs = [tensor for _, tensor in named_tensors(sites.OUTPUT, result)]
        self._add_boundary("output", named := self._boundary.outputs(result))
        self.sheet.collect()
        weights_id = self._weighing.finish() if self._weighing else None
        if self._fields["compiled"]:
            note("The DiT ran under torch.compile: its inputs and output were recorded, and no module inside it.")
        elif any(node.compiled and node.children for node in self._counts):
            note("Some modules ran under torch.compile: their inputs and outputs were recorded, and nothing inside.")
        modules, modules_key = self.tree.describe()
        grad = self._checkpointed or any(tensor.requires_grad for tensor in outputs)
        if grad:
            self._context.taps.trainer_runs()
        seq = self.sheet.write(
            self.tree.root.cls,
            self._arguments,
            self._flags,
            self._parallel,
            modules,
            modules_key,
            self.tree.config,
            self._boundary.view(named),
            self.tree.checkpoint,
            kind="call",
            shapes=self._shapes,
            weights=weights_id,
            grad=grad,
            **self._fields,
        )
        if grad and self._context.loss:
            self._context.loss.mark(outputs, self.sheet.batch, seq)


class Opened(threading.local):
    """The call of a DiT that each thread is in."""

    call: Call | None = None
