"""One sample's step on one side: its tensors, its guidance and the density that scores it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paritycheck.dump.loss import sampled_positions
from paritycheck.dump.opened import Stored
from paritycheck.dump.sites import DRAWN, GUIDED, LOG_PROB, MEAN, NEXT, OUTPUT, SAMPLE, STD
from paritycheck.model.parts import Part, generated_part, squeezed
from paritycheck.numerics.dtypes import cast, widen
from paritycheck.numerics.guidance import Fit, fit
from paritycheck.numerics.sde import Density, densities
from paritycheck.pairing.samples import Step
from paritycheck.pairing.steps import used_sigmas, values_of
from paritycheck.run.rows import DumpRow


def rms(values: np.ndarray) -> float:
    return math.sqrt(float(np.mean(np.square(values))))


def flat(tensor: Stored | None, size: int) -> np.ndarray | None:
    """None unless the tensor has this many elements, and the budget kept them."""
    values = None if tensor is None or math.prod(tensor.shape) != size else tensor.load()
    return None if values is None else values.reshape(-1)


def sampled(tensor: Stored | None, size: int) -> np.ndarray | None:
    """The elements at which a residual of this size is kept."""
    values = flat(tensor, size)
    return None if values is None else widen(values[sampled_positions(size)])


@dataclass(frozen=True, eq=False)
class Transition:
    """Its tensors are flat and in fp64, and are read when first asked for. One that the dump lacks is None."""

    step: Step
    # Its tensors hold only the elements at which the loss's residuals are kept.
    is_sampled: bool = False

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return next((squeezed(found.shape) for site in (NEXT, SAMPLE, GUIDED) if (found := self.step.site(site))), ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, tensor: Stored | None) -> np.ndarray | None:
        if self.is_sampled:
            return sampled(tensor, self.size)
        return None if (values := flat(tensor, self.size)) is None else widen(values)

    @cached_property
    def latent(self) -> np.ndarray | None:
        return self.read(self.step.site(SAMPLE))

    @cached_property
    def guided(self) -> np.ndarray | None:
        return self.read(self.step.site(GUIDED))

    @cached_property
    def mean(self) -> np.ndarray | None:
        return self.read(self.step.site(MEAN))

    @cached_property
    def following(self) -> np.ndarray | None:
        """The next latent that the step returned or was given."""
        return self.read(self.step.site(NEXT))

    @cached_property
    def drawn(self) -> np.ndarray | None:
        """The next latent that a sampler scored, before it rounded it."""
        return self.following if self.step.site(DRAWN) is None else self.read(self.step.site(DRAWN))

    @cached_property
    def stored(self) -> np.ndarray | None:
        """The next latent as a sampler went on from it."""
        if self.following is None or self.step.rounded_to is None:
            return self.following
        return widen(cast(self.following, self.step.rounded_to))

    @cached_property
    def part(self) -> Part | None:
        """What the step takes of an output that is larger than its latent."""
        stored = [found for row in self.step.rows if (found := row.site(OUTPUT))]
        if len({found.shape for found in stored}) != 1 or math.prod(stored[0].shape) == self.size:
            return None
        outputs = [values for found in stored if (values := found.load()) is not None]
        made = (flat(self.step.site(site), self.size) for site in (GUIDED, MEAN))
        beside = [latent] if (latent := flat(self.step.site(SAMPLE), self.size)) is not None else []
        return (
            generated_part(outputs, self.shape, next((m for m in made if m is not None), None), beside)
            if outputs
            else None
        )

    def output_of(self, row: DumpRow) -> np.ndarray | None:
        """The generated part of a row's output. The row may be the other side's."""
        if (found := row.site(OUTPUT)) is None or self.part is None:
            return self.read(found)
        if (values := flat(found, math.prod(self.part.shape))) is None:
            return self.read(found)
        return widen(self.part.of(values)[sampled_positions(self.size) if self.is_sampled else slice(None)])

    @cached_property
    def outputs(self) -> tuple[np.ndarray, ...]:
        """Each CFG branch's output. Empty where the step takes no range of it."""
        found = tuple(values for row in self.step.rows if (values := self.output_of(row)) is not None)
        return found if len(found) == len(self.step.rows) else ()

    @cached_property
    def guidance(self) -> Fit | None:
        """Each branch's weight in the mean."""
        return None if self.mean is None or self.latent is None else fit(self.mean, self.outputs, [self.latent])

    @cached_property
    def log_prob(self) -> float | None:
        """The mean, where the step gives one for each element."""
        values = values_of(self.step, LOG_PROB)
        return float(widen(values).mean()) if values is not None and values.size else None

    @property
    def sample_log_prob(self) -> float | None:
        """Only where the step gives one for the whole sample, as the loss takes it."""
        found = self.step.site(LOG_PROB)
        return self.log_prob if found is not None and math.prod(found.shape) == 1 else None

    @cached_property
    def densities(self) -> list[Density]:
        """Those that its std allows. Steps return the std with or without sqrt(-dt)."""
        std, sigmas = values_of(self.step, STD), used_sigmas(self.step)
        if std is None or std.size != 1:
            return []
        bare = float(widen(std)[0])
        return densities([bare, *(() if sigmas is None else [bare * np.sqrt(float(sigmas[0] - sigmas[1]))])])

    @cached_property
    def density(self) -> Density | None:
        """The convention that comes nearest to the recorded log-prob."""
        drawn, mean, log_prob = self.drawn, self.mean, self.log_prob
        if drawn is None or mean is None or log_prob is None:
            return None
        misses = np.nan_to_num([abs(density(drawn, mean) - log_prob) for density in self.densities], nan=np.inf)
        return self.densities[int(np.argmin(misses))] if self.densities else None

    @property
    def is_unnormalised(self) -> bool:
        """Its log-prob is the mean square alone, with no std to divide by."""
        settings = self.step.event.layout.arguments
        return settings.get("sde_type") in ("cps", "ode") or bool(settings.get("log_prob_no_const"))


@dataclass(frozen=True, eq=False)
class Draw:
    """A rollout's transition, at the sampled positions, whose noise is known."""

    transition: Transition
    latent: np.ndarray
    following: np.ndarray
    noise: np.ndarray
    guidance: Fit


def draw_of(step: Step) -> Draw | None:
    """None where the step has no mean, or a budget has left its values out."""
    own = Transition(step, is_sampled=True)
    latent, following, mean = own.latent, own.following, own.mean
    if latent is None or following is None or mean is None or not np.isfinite([latent, following, mean]).all():
        return None
    assert own.guidance is not None
    return Draw(own, latent, following, following - mean, own.guidance)
