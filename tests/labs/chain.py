"""What each name of `habits.py` must get, link by link. Options of the loop follow a name, as in "name updates=2"."""

import ast
import random

HEALTHY = [
    # The samples differ.
    *["", "dup=True same_noise=True", "evalpass=True"],
    # Each sample gets its own weight.
    *["clip-asymmetric updates=2", "columns", "advantage-signs B=4", "advantage-some-zero B=4", "maximize kl"],
    *["minimum updates=2", "dual-clip updates=2", "where updates=2"],
    # Each term trains.
    *["kl masked", "kl-k3 masked", "kl-logged masked entropy"],
    *["kl", "kl resumed", "kl-logged", "kl-k3", "kl-mse", "kl-apart", "kl-unweighted", "kl-measured", "kl entropy"],
    *["ref-copy", "ref-half", "entropy", "hinge", "kl ckpt='blocks'", "kl resumed ckpt='reentrant'"],
    # The optimizer gets what the backward passes made.
    *["clip", "clip-value", "clip-groups", "scaler clip", "scaler fused", "scaler fused clip", "averaged", "buffer"],
    *["zero-first", "zero-kept", "probe", "spike", "clip-by-scale", "closure clip"],
    *["kl kernels='no_grad'", "kl-k3 resumed recompute=True kernels='any' ckpt='reentrant'"],
    # The update is the optimizer's.
    *["foreach groups", "two-optimizers clip", "sgd", "closure", "lookahead updates=2", "warm-up", "decay", "masters"],
    *["ema-swap", "ema resumed", "ema-cast resumed", "ema-cast"],
    *["masters scaler clip", "masters clip-value", "two-optimizers warm-up buffer", "lookahead closure probe"],
]

# The first finding, as "rule: kind".
FAULTS = {
    "seed-rounds": "same-noise: rounds",
    "seed-step-rounds": "same-noise: rounds",
    "seed-steps": "same-noise: steps",
    "seed-start": "same-noise: steps",
    "one-noise dup=True same_noise=True": "same-noise: copies",
    "advantage-outer": "advantage: broadcast",
    "old-outer": "advantage: broadcast",
    "advantage-mean B=4": "advantage: uniform",
    "advantage-first B=4": "advantage: uniform",
    "clip-sign": "clip-range: leaves-out-1",
    "clip-around-0": "clip-range: leaves-out-1",
    "clip-side updates=2": "clip-range: wrong-side",
    "clip-side where updates=2 B=4": "clip-range: wrong-side",
    "clip-before-advantage updates=2 B=4": "clip-range: wrong-side",
    "kl-no-grad": "detached-term: reference",
    "kl-no-grad resumed": "detached-term: reference",
    "kl-no-grad where": "detached-term: reference",
    "kl-detached masked": "detached-term: reference",
    "kl-item": "detached-term: reference",
    "policy-detached": "detached-term: policy",
    "policy-detached probe": "detached-term: policy",
    "policy-detached masked": "detached-term: policy",
    "ref-is-policy": "reference: is-policy",
    "ref-is-policy kernels='no_grad'": "reference: is-policy",
    "ref-shares kl-k3 kernels='any'": "reference: is-policy",
    "kl-sign kernels='no_grad'": "reference: sign",
    "policy-detached kernels='no_grad'": "detached-term: policy",
    "ref-is-policy kl-k3": "reference: is-policy",
    "ref-shares kl-mse": "reference: is-policy",
    "ref-timestep": "reference: inputs",
    "ref-prompt": "reference: inputs",
    "ref-latent": "reference: inputs",
    "ref-latent kl-apart": "reference: inputs",
    "ref-unguided cfg='split'": "reference: branch",
    "kl-sign": "reference: sign",
    "recompute-scale resumed ckpt='blocks'": "recompute: activations",
    "recompute-scale resumed ckpt='reentrant'": "recompute: activations",
    "zero-inside": "accumulation: cleared",
    "never-zero": "accumulation: carried",
    "clip-inside": "accumulation: rescaled",
    "turned": "accumulation: turned",
    "clip-negative": "accumulation: turned",
    "clip-scaled": "accumulation: scaled",
    "clip-scaled fused": "accumulation: scaled",
    "clip-scaled clip": "accumulation: scaled",
    "clip-scaled masters": "accumulation: scaled",
    "zero-inside closure": "accumulation: cleared",
    "loss-cut": "no-gradient: cut",
    "clip-zero": "no-gradient: clip",
    "zero-before-step": "no-gradient: zeroed",
    "half-held": "unheld-weights: adapter",
    "second-forgotten": "unheld-weights: unstepped",
    "step-twice": "optimizer-step: twice",
    "large-eps": "optimizer-step: small",
    "decay-in-gradient resumed": "optimizer-step: decay",
    "never-warm": "learning-rate: never-rises",
    "decay-below-zero": "learning-rate: negative",
    "stale-masters": "overwritten: masters",
    "masters-not-copied": "overwritten: masters",
    "masters-not-copied clip-value": "overwritten: masters",
    "ema-left-in": "overwritten: undone",
    "ema-left-in updates=2": "overwritten: undone",
    "reload": "overwritten: reset",
    "reload-one": "overwritten: reset",
    "ema-half resumed": "stuck-average: rounds-away",
    "ema-half": "stuck-average: rounds-away",
    "ema-half masters": "stuck-average: rounds-away",
    "ema-half-in-place resumed": "stuck-average: rounds-away",
}

# Healthy practice can give these too.
WARNINGS = {
    "one-noise dup=True": "same-noise",
    "advantage-raw": "advantage",
    "advantage-ones": "advantage",
    "advantage-zero": "advantage",
    "clip-side": "clip-range",
    "kl-detached entropy": "detached-term",
    "policy-detached masked kernels='no_grad'": "detached-term",
    "clip-each": "accumulation",
    "decay-early": "learning-rate",
    "group-at-zero": "learning-rate",
    "new-optimizer": "optimizer-step",
}


def options_of(case):
    settings = (word.partition("=") for word in case.split() if "=" in word)
    names = [word for word in case.split() if "=" not in word]
    return {"habits": names, "epochs": 3} | {name: ast.literal_eval(value) for name, _, value in settings}


# A loop has one habit of each list. A fault takes the place of those in the lists that stand beside its rule.
_CHOICES = [
    (["clip-asymmetric", "where", "minimum", "dual-clip"], ["clip-range"]),
    (["advantage-signs"], ["advantage"]),
    (["kl", "kl-logged", "kl-k3", "kl-mse", "kl-unweighted", "ref-copy", "ref-half"], ["detached-term", "reference"]),
    (["entropy", "hinge"], ["detached-term", "reference"]),
    (["masked"], []),
    (["resumed"], ["detached-term", "reference"]),
    (["clip", "clip-value", "averaged", "buffer", "zero-first", "zero-kept", "probe"], ["accumulation", "no-gradient"]),
    (["scaler"], ["no-gradient"]),
    (["foreach", "lookahead"], ["optimizer-step", "unheld-weights", "overwritten", "stuck-average", "accumulation"]),
    (["closure"], ["optimizer-step", "overwritten"]),
    (
        ["fused", "foreach groups", "two-optimizers", "masters"],
        ["no-gradient", "optimizer-step", "unheld-weights", "overwritten"],
    ),
    (["warm-up", "decay"], ["learning-rate", "overwritten", "stuck-average", "clip-range"]),
    (["ema-swap", "ema", "ema-cast"], ["overwritten", "stuck-average"]),
]


def limit(options, result):
    """Why the dump of this loop cannot prove its fault, if there is a reason."""
    names = set(options["habits"])
    reasons = {
        "a loss that chooses with where() shows its side only in samples outside the range": {"clip-side", "where"}
        <= names,
        "unscaling divides a gradient that was not cleared by the scale, so none of it is left": {
            "never-zero",
            "scaler",
        }
        <= names,
        "behind other kernels, a loss that is only a slight distance may be a distillation": "kernels" in options
        and "policy-detached" in names
        and any(text.startswith("detached-term") for text in result.warnings),
        "behind other kernels, no term is exactly zero to show which branches it compares": "kernels" in options
        and "ref-unguided" in names
        and any(text.startswith("reference") for text in result.warnings),
        "weights that move elsewhere than back may have been merged or projected": "ema-left-in" in names
        and any(text.startswith("overwritten") for text in result.warnings),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def draw(seed):
    """A loop's options, and the rule of its fault if it has one."""
    chance = random.Random(seed)
    fault = chance.choice([*FAULTS]) if chance.random() < 0.5 else ""
    rule = FAULTS.get(fault, "").partition(":")[0]
    names = [chance.choice(own) for own, rules in _CHOICES if chance.random() < 0.45 and rule not in rules]
    options = {
        "seed": chance.randrange(10),
        "tapped": chance.random() < 0.4,
        "cfg": chance.choice([None, "joint", "split"]),
        "B": chance.choice([2, 4]),
        "updates": chance.choice([1, 2]),
        "ckpt": chance.choice([None, None, "blocks", "reentrant", "whole", "whole_reentrant"]),
        "steps": chance.choice([[0, 1], [1, 2], [0, 2]]),
        "layers": 1,
    }
    options |= {name: chance.random() < 0.25 for name in ("shuffle", "recompute", "evalpass", "dup")}
    return options | options_of(" ".join([*names, fault])), rule
