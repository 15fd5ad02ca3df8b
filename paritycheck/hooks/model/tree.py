"""A DiT's modules under their site names, with wrappers looked through."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import methodcaller
from typing import Any

from torch import Tensor, nn

from paritycheck.dump.schema import Lora, Module, Scalar
from paritycheck.dump.sites import argument_site
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture.places import forward_source
from paritycheck.hooks.engines.protocol import Engine, LoraLayer, Names, Shortcut
from paritycheck.hooks.model.attributes import Attributes, settings_of
from paritycheck.hooks.model.config import config_of
from paritycheck.hooks.model.lora import lora_layer
from paritycheck.hooks.model.probe import Probe
from paritycheck.hooks.model.saving import checkpoint_of
from paritycheck.hooks.model.sharding import below_fsdp1, gathers_alone
from paritycheck.hooks.tensors.nested import qualified
from paritycheck.hooks.tensors.signature import Signature, forward_signature

# The attributes under which wrappers hold the module that they stand in for.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(eq=False, slots=True)
class Node:
    # The module whose calls are watched, and the one below any wrapper, which has the weights and settings.
    module: Any
    base: Any
    # The engine's own name for it.
    native: str
    signature: Signature
    cls: str
    adapter: LoraLayer | None = None
    # The attribute that a call goes through; None where no call can be seen.
    entry: str | None = "forward"
    compiled: bool = False
    # An engine's linears may return their bias beside their output.
    returns_bias: bool = False
    # Its tensors are recorded with the heads before the tokens, as diffusers has them.
    transposed: bool = False
    children: list["Node"] = field(default_factory=list)
    # Its site name, or several for a fused projection.
    paths: tuple[str, ...] = ()
    path: str = ""
    fused: bool = False
    # The site of its first argument, where a call with that one alone needs nothing more.
    first_argument: str | None = None
    recorded: bool = True
    traces_ops: bool = False
    # For a unit that is gathered on its own inside a LoRA wrapper: that wrapper.
    owner: "Node | None" = None
    shortcut: Shortcut | None = None
    settings: dict[str, Scalar] = field(default_factory=dict)
    source: str | None = None
    lora: Lora | tuple[Lora, ...] | None = None

    def lora_of(self, part: int) -> Lora | None:
        return self.lora[part] if isinstance(self.lora, tuple) else self.lora

    def widths(self, total: int) -> list[int]:
        """How a fused projection's outputs are divided among its parts."""
        sizes = list(getattr(self.base, "output_partition_sizes", ()))
        if len(sizes) != len(self.paths):
            sizes = [1] * len(self.paths)
        return [total * size // sum(sizes) for size in sizes]


def _compiled_entry(module: Any) -> str | None:
    own = vars(module)
    if own.get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    forward = own.get("forward") or type(module).forward
    compiled = hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)
    return "forward" if compiled else None


def _wrapped(module: Any) -> Any:
    # For the length of a forward, cache-dit replaces a list of blocks with a list of one module that holds them.
    if type(module) is nn.ModuleList and len(module) == 1 and type(module[0]).__module__.startswith("cache_dit."):
        return module[0]._modules.get("transformer_blocks")
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


class Tree:
    """It holds the DiT itself weakly, so that capture keeps no model alive."""

    def __init__(self, model: Any, engines: tuple[Engine, ...], settings: Settings) -> None:
        self._engines = engines
        self.nodes: list[Node] = []
        self._seen: set[int] = {id(model)}
        self._children: list[dict[str, Any]] = []
        self._known_children: list[tuple[Any, ...]] = []
        proxy, self._model = weakref.proxy(model), weakref.ref(model)
        self.root = Node(proxy, proxy, "", forward_signature(type(model).forward), qualified(type(model)), entry=None)
        self.nodes.append(self.root)
        self._add_children(self.root, model, visible=True)
        natives = {node.native: node.base for node in self.nodes}
        self.names = next(filter(None, (engine.names(model, natives) for engine in self._engines)), Names())
        self.by_native = {node.native: node for node in self.nodes}
        owners = [engine for engine in self._engines if engine.owns(type(model))]
        shortcuts = {path: shortcut for engine in owners for path, shortcut in engine.shortcuts(natives).items()}
        for node in self.nodes:
            node.shortcut = shortcuts.get(node.native)
            node.paths = self.names.fused.get(node.native) or (self.names.modules.get(node.native, node.native),)
            node.settings, node.transposed = settings_of(node.base), node.native in self.names.transposed
            node.source = forward_source(node.base)
            node.traces_ops = _matches(node, settings.ops)
            node.recorded = not settings.sites or node.traces_ops or _matches(node, settings.sites)
            node.path, node.fused = node.paths[0], len(node.paths) > 1
            if node.recorded and not (node.fused or node.shortcut) and node.signature.positional:
                node.first_argument = argument_site(node.path, node.signature.positional[0])
        self.watched = [node for node in self.nodes if node.entry]
        self.adapted = {node: node.adapter for node in self.nodes if node.adapter}
        self.watched += [
            Node(unit, unit, node.native, node.signature, node.cls, owner=node)
            for node, adapter in self.adapted.items()
            for unit in adapter.layer.modules()
            if node.entry and unit is not node.module and gathers_alone(unit)
        ]
        # The classes whose code may have been traced by the compiler.
        self.traced = {
            cls for node in self.nodes if node.compiled for each in node.module.modules() for cls in type(each).__mro__
        }
        self._members = {*map(id, model.modules())}
        self.probe = Probe(list(model.modules()))
        self.config, self.checkpoint = config_of(model), checkpoint_of(model)
        self._version = object()
        self._described: dict[object, tuple[Module, ...]] = {}
        self._owners = [(node, node.base) for node in self.nodes[1:]]
        self._owners += [(node, node.module) for node in self.nodes[1:] if node.module is not node.base]
        self._attributes = Attributes([vars(module) for _, module in self._owners])

    def has(self, module: Any) -> bool:
        return id(module) in self._members

    def placeholders(self) -> Callable[[Tensor], bool] | None:
        """Where an engine offloads the layers, a test for what it leaves in their weights' place."""
        model = self._model()
        return next(filter(None, (engine.placeholders(model) for engine in self._engines)), None)

    def _remember(self, module: Any) -> None:
        self._children.append(module._modules)
        self._known_children.append(tuple(module._modules.values()))

    def _add_children(self, parent: Node, module: Any, visible: bool) -> None:
        self._remember(module)
        for name, child in module._modules.items():
            if child is not None and id(child) not in self._seen:
                self._seen.add(id(child))
                parent.children.append(self._add(child, f"{parent.native}.{name}".removeprefix("."), visible))

    def _add(self, module: Any, native: str, visible: bool) -> Node:
        # Calls are watched as deep within the wrappers as they can be seen: a compiled one hides what is below it.
        while not _compiled_entry(module) and (inner := _wrapped(module)) is not None:
            self._remember(module)
            module = inner
        base = module
        while (inner := _wrapped(base)) is not None:
            base = inner
        node = Node(module, base, native, forward_signature(type(base).forward), "")
        node.adapter = lora_layer(base, self._engines)
        if node.adapter:
            for part in base.modules():
                self._remember(part)
            while lora_layer(node.base, self._engines):
                node.base = below_fsdp1(node.base.base_layer)
        node.cls = qualified(type(node.base))
        node.returns_bias = any(engine.returns_bias(type(node.base)) for engine in self._engines)
        compiled = _compiled_entry(module)
        node.compiled = compiled is not None
        node.entry = (compiled or "forward") if visible and not isinstance(base, _CONTAINERS) else None
        self.nodes.append(node)
        if not node.adapter:
            self._add_children(node, base, visible and not compiled)
        return node

    def refresh(self) -> bool:
        """Take in changed settings. False if modules have been replaced or compiled, so that a new tree is needed."""
        if [*map(tuple, map(methodcaller("values"), self._children))] != self._known_children:
            return False
        # The DiT's own attributes are read every time: to watch its dictionary would be to keep it alive.
        for node in (self.root, *(self._owners[place][0] for place in self._attributes.changed())):
            if node.entry and node.compiled != bool(_compiled_entry(node.module)):
                return False
            if (settings := settings_of(node.base)) != node.settings:
                node.settings, self._version, self._described = settings, object(), {}
                node.source = forward_source(node.base)
        return True

    def describe(self) -> tuple[tuple[Module, ...], object]:
        """The modules as the call found them, and a key that is equal only where they are."""
        key = (self._version, tuple(node.lora for node in self.adapted))
        if key not in self._described:
            self._described[key] = tuple(
                Module(path=path, cls=node.cls, settings=node.settings, lora=node.lora_of(part), source=node.source)
                for node in self.nodes
                if not isinstance(node.base, _CONTAINERS)
                for part, path in enumerate(node.paths)
            )
        return self._described[key], key


def _matches(node: Node, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path, glob) for path in node.paths for glob in globs)
