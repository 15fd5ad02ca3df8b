"""Under `--every`, decide whether a call is recorded. This is all that a call between windows costs."""

import torch
from torch import Tensor

from paritycheck.dump.fingerprints import row_keys
from paritycheck.hooks.boot.labels import CURRENT_LABEL
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.windows import Windows
from paritycheck.hooks.engines.protocol import row_fraction
from paritycheck.hooks.model.instances import Instance
from paritycheck.hooks.model.tree import Tree
from paritycheck.hooks.model.versions import fingerprint
from paritycheck.hooks.recorder.call import adapters_of, engine_fields, parallel_of, will_run_again
from paritycheck.hooks.tensors.memory import on_host
from paritycheck.hooks.tensors.sheet import sketches_of


class Admission:
    """In two parts, since a look at the weights is worth its cost only for a call that has rows to keep."""

    def __init__(
        self, capture: Capture, windows: Windows, instance: Instance, latent: Tensor, inputs: list[tuple[str, Tensor]]
    ) -> None:
        self._capture, self._windows, self._rounds, self._instance = capture, windows, windows.rounds, instance
        self.sketches = on_host(sketches_of(latent, len(latent)))
        self._keys = row_keys(self.sketches.numpy())
        self._device, self._parallel = latent.device, parallel_of(capture)
        side = CURRENT_LABEL.get() or instance.side or capture.settings.side
        self._counts = side not in ("reference", "ignore")
        if self._counts:
            self._rounds.call(self._keys, side != "rollout" and (torch.is_grad_enabled() or will_run_again(inputs)))

    def has_rows(self) -> bool:
        fraction = row_fraction(self._capture.settings.rows * self._rounds.fraction, self._parallel)
        self._capture.settle(self._device, fraction)
        return self._windows.admit(self._keys, fraction)

    def has_rows_on(self, tree: Tree) -> bool:
        """Where nothing else is counted, new weights begin a round."""
        capture, rounds = self._capture, self._rounds
        if rounds.unit != "versions" or not self._counts or adapters_of(tree) == ():
            return True
        held = any(instance.optimizers for instance in list(capture.instances.values()))
        if held or engine_fields(capture, tree.root.module.__class__).get("warm_up"):
            return True
        rounds.version(self._instance.number, fingerprint(tree), self._keys)
        return self.has_rows()
