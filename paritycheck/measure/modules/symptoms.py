"""What a rule is asked to explain. A rule answers for the kinds of symptom that it knows, and passes on the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paritycheck.dump.sites import lies_in
from paritycheck.measure.case import load_both
from paritycheck.measure.dtypes import compute_dtype
from paritycheck.measure.limits import within_rounding
from paritycheck.measure.modules.roots import Root
from paritycheck.measure.modules.views import ModulePair, View
from paritycheck.numerics.devices import Product, reduced_products
from paritycheck.pairing.steps import StepPair
from paritycheck.run.rows import DumpRow


class Symptom:
    """Something that differs."""


@dataclass(frozen=True)
class WholeCall(Symptom):
    """A row differs. Is the whole model run in another way?"""

    view: View


@dataclass(frozen=True)
class UnequalInput(Symptom):
    view: View
    # Among the plan's sites.
    index: int


@dataclass(frozen=True)
class ModuleWeights(Symptom):
    """A module's output differs. Do its weights or its adapter? That shows without equal inputs."""

    view: View
    unit: ModulePair


@dataclass(frozen=True)
class ModuleSettings(Symptom):
    """A module's output differs. Do its settings? That shows without equal inputs."""

    unit: ModulePair


@dataclass(frozen=True)
class LoneInputs(Symptom):
    """A row differs on equal inputs. Is it for an input that only one side has?"""

    view: View


@dataclass(frozen=True)
class RanksDisagree(Symptom):
    row: DumpRow
    side: str
    site: str


@dataclass(frozen=True)
class UnequalRoot(Symptom):
    """A module has equal inputs and weights, and makes something unequal."""

    view: View
    root: Root

    @cached_property
    def values(self) -> tuple[np.ndarray, np.ndarray] | None:
        return load_both(self.root.tensors)

    @cached_property
    def beyond_rounding(self) -> bool:
        """False where the values were not kept."""
        rows = self.view.pair.left, self.view.pair.right
        reduced = reduced_products(*(row.event.layout.flags for row in rows))
        dtypes = [reduced.get(product) for product in self._products()]
        return self.values is not None and not within_rounding(*self.values, compute_dtype(rows[0]), *dtypes)

    def _products(self) -> set[Product]:
        """The kinds of product that may have run here, in the module itself or in one that has no site of its own."""
        unit = self.root.unit
        inner = [one for path, one in self.view.units.items() if lies_in(path, unit.path) and not one.outputs]
        weights = (one.left.weights.get("weight") for one in (unit, *inner))
        ranks = {len(held.facts.shape) for held in weights if held}
        found: set[Product] = {"convolution"} if max(ranks, default=0) > 2 else set()
        # Attention multiplies matrices without a weight.
        if 2 in ranks or unit not in self.view.leaves or "Attention" in unit.left.class_name:
            found.add("matmul")
        return found


@dataclass(frozen=True)
class Rootless(Symptom):
    """A row differs, and no module is found where that begins."""

    view: View


@dataclass(frozen=True)
class UnequalStep(Symptom):
    step: StepPair
    site: str
    # The DiT outputs that fed the step are equal.
    outputs_equal: bool
