"""The gradients that a standard pins: a digest and a norm for each update, beside the digests of the calls."""

from collections.abc import Mapping, Sequence

from xxhash import xxh3_64_intdigest

from paritycheck.dump.loss import read_loss
from paritycheck.dump.opened import Dump
from paritycheck.run.jobs import JobUpdate, jobs_of

# "<digest> <norm>", by "update <number>".
Pins = dict[str, str]
# What a standard keeps, from the start of the run.
MAX_UPDATES = 200


def pin_gradients(dumps: Sequence[Dump]) -> Pins:
    pins: Pins = {}
    for number, job in enumerate(jobs_of({f: read_loss(f) for dump in dumps for f in dump.folders}), 1):
        whose = f"job {number}, " if number > 1 else ""
        pins |= {f"{whose}update {u.number}": _pin(u) for u in job.updates[:MAX_UPDATES] if u.is_whole}
    return pins


def _pin(update: JobUpdate) -> str:
    parts = sorted(f"{p.name} {p.gradient}" for weight in update.weights.values() for p in weight.parts)
    return f"{xxh3_64_intdigest(' '.join(parts).encode(errors='replace')):016x} {update.norm:.6g}"


def gradient_failures(recorded: Mapping[str, str], run: Mapping[str, str]) -> list[str]:
    """The first update that differs. Every later one follows from it."""
    for label, pin in run.items():
        if label in recorded and recorded[label][:16] != pin[:16]:
            was, now = (float(text[17:]) for text in (recorded[label], pin))
            scale = f", {now / was:.3g} times the standard's" if was else ", where the standard's is 0"
            return [f"gradient: not the standard's from {label}; its norm is {now:.6g}{scale}"]
    return []


def gradient_doubts(recorded: Mapping[str, str], run: Mapping[str, str]) -> list[str]:
    if lacking := len(recorded.keys() - run.keys()):
        return [
            f"The standard pins the gradients of {len(recorded)} updates, and the run lacks {lacking} of them. "
            "Capture the whole run without --no-loss."
        ]
    return []
