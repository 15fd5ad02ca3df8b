"""What the tests of a captured engine do to sglang's Wan, inside its worker."""

import functools
import inspect
import itertools
from types import ModuleType
from unittest import mock

import torch

from paritycheck.hooks.capture.current import note
from paritycheck.hooks.model.probe import Probe


def _controller():
    from sglang.multimodal_gen.runtime.post_training.flow_rollout_controller import FlowRolloutController

    return FlowRolloutController


def _replace_step(kind=lambda function: function):
    """As UniRL does: the new function never calls what it found in its place."""
    own = inspect.unwrap(_controller().flow_sde_sampling)

    def flow_sde_sampling(self, *args, **kwargs):
        return own(self, *args, **kwargs)

    flow_sde_sampling.__wrapped__ = own
    _controller().flow_sde_sampling = kind(flow_sde_sampling)


def _allow_the_cache(dit):
    """sglang wraps every linear layer for an adapter, and caches the text's keys and values only for plain ones."""

    def unwrap(module, args):
        for attention in (block.attn2 for block in dit.blocks):
            for name in ("to_k", "to_v"):
                layer = getattr(attention, name)
                setattr(attention, name, getattr(layer, "base_layer", layer))

    dit.register_forward_pre_hook(unwrap)


def production(dit):
    """Report the path that each block runs on. The chain of residuals is otherwise left to CUDA."""
    type(dit.blocks[0]).chains_ffn_residual = True

    def report(module, args, kwargs):
        cached, chained = kwargs.get("text_kv") is not None, kwargs.get("ffn_residual") is not None
        note(f"plain={dit._plain_blocks()} cached={cached} chained={chained}")

    dit.blocks[-1].register_forward_pre_hook(report, with_kwargs=True)
    _allow_the_cache(dit)
    _replace_step()


def spoiled_cache(dit):
    """Every use of the cached values changes them."""

    def spoil(module, args, kwargs):
        if kwargs.get("text_kv") is not None:
            kwargs["text_kv"][1].mul_(1.5)

    dit.blocks[-1].register_forward_pre_hook(spoil, with_kwargs=True)
    _allow_the_cache(dit)


def hidden_step(dit):
    _replace_step(functools.partialmethod)


def _offload(dit):
    """sglang's own manager, which asks for a GPU's streams. On the CPU each copy is over when it returns."""
    from sglang.multimodal_gen.runtime.managers.memory_managers import layerwise_offload

    streams = mock.MagicMock(current_device=lambda: 0)
    layerwise_offload.torch = ModuleType("torch")
    vars(layerwise_offload.torch).update(vars(torch), get_device_module=lambda *_: streams)
    sizes = {"layers_attr_str": "blocks", "num_layers": len(dit.blocks)}
    manager = layerwise_offload.LayerwiseOffloadManager(dit, **sizes, enabled=True, pin_cpu_memory=False)
    assert dit.blocks[-1].scale_shift_table.shape == (1,)
    dit.layerwise_offload_managers = [manager]
    calls = itertools.count()

    def release(module, args):
        """Some calls begin with no layer on the device, as a request's first does, and the others with one."""
        if next(calls) % 4 == 0:
            manager.release_all()

    dit.register_forward_pre_hook(release)


def offloaded(dit):
    with torch.no_grad():
        dit.blocks[1].ffn.fc_out.weight.mul_(2)
    _offload(dit)
    _probe_as_on_a_device()


@functools.cache
def _probe_as_on_a_device():
    """What the probe finds on a GPU is known only when the call is over, and its layers are offloaded again."""
    look = Probe.look

    def late(probe, queues):
        counted, on_host, _ = look(probe, queues)
        return counted, 0, lambda: on_host

    Probe.look = late


def offloaded_and_opaque(dit):
    """A compiled block is seen only from outside the hooks that fetch and release its weights."""
    _offload(dit)
    dit.blocks[1]._compiled_call_impl = dit.blocks[1]._call_impl
