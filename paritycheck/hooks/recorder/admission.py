"""Under `--every`, decide whether a call is recorded. This is all that a call between windows costs."""

import torch

from paritycheck.dump.fingerprints import row_keys
from paritycheck.hooks.boot.labels import CURRENT_LABEL
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.capture.windows import Windows
from paritycheck.hooks.engines.protocol import row_fraction
from paritycheck.hooks.model.registry import Instance, Models
from paritycheck.hooks.model.tree import Tree
from paritycheck.hooks.model.versions import fingerprint
from paritycheck.hooks.recorder.boundary import Boundary
from paritycheck.hooks.recorder.call import adapters_of, engine_fields, parallel_of, will_run_again
from paritycheck.hooks.tensors.memory import on_host


class Admission:
    """In two parts, since a look at the weights is worth its cost only for a call that has rows to keep."""

    def __init__(
        self,
        sink: Sink,
        models: Models,
        windows: Windows,
        instance: Instance,
        boundary: Boundary,
    ) -> None:
        self._sink, self._windows, self._rounds, self._instance = sink, windows, windows.rounds, instance
        self._models = models
        self.sketches = on_host(boundary.sketches())
        self._keys = row_keys(self.sketches.numpy())
        self._device, self._parallel = boundary.latent.device, parallel_of(models.engines)
        side = CURRENT_LABEL.get() or instance.side or sink.settings.side
        self._counts = side not in ("reference", "ignore")
        if self._counts:
            self._rounds.call(
                self._keys, side != "rollout" and (torch.is_grad_enabled() or will_run_again(boundary.given))
            )

    def has_rows(self) -> bool:
        fraction = row_fraction(self._sink.settings.rows * self._rounds.fraction, self._parallel)
        self._sink.settle(self._device, fraction)
        # Another thread's call must end in the folder that it began in.
        if not any(instance.open_calls for instance in self._models.all()):
            self._sink.turn_window(self._windows, fraction)
        return self._windows.admit(self._keys, self._sink.process.row_fraction)

    def has_rows_on(self, tree: Tree) -> bool:
        """Where nothing else is counted, new weights begin a round."""
        models, rounds = self._models, self._rounds
        if rounds.unit != "versions" or not self._counts or adapters_of(tree) == ():
            return True
        if models.any_held or engine_fields(models.engines, tree.root.module.__class__).get("warm_up"):
            return True
        rounds.version(self._instance.number, fingerprint(tree), self._keys)
        return self.has_rows()
