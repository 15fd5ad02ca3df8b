"""Each backward pass with the calls that it trained, and the other passes that the trainer ran for it."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from paritycheck.dump.loss import Backward, Ratio, Term
from paritycheck.dump.opened import Event, Folder
from paritycheck.measure.loss.errors import STEEPEST, output_distance, sampled_output
from paritycheck.measure.loss.placing import placings
from paritycheck.measure.transitions import rms
from paritycheck.run.jobs import Job
from paritycheck.run.rows import DumpRow, rows_of
from paritycheck.run.run import Run

# A term above this share of the output, or a gap above half of it, is more than rounding makes in any dtype.
_SLIGHT = 0.1


def weights_of(call: Event) -> tuple:
    return call.record.instance, call.record.adapters, call.record.weights


@dataclass(frozen=True, eq=False)
class Turn:
    backward: Backward
    trained: list[Event]
    # The trainer's other calls since the backward pass before. A sampler's are not among them.
    beside: list[Event]

    @cached_property
    def rows(self) -> list[DumpRow]:
        return rows_of(self.trained)

    @cached_property
    def references(self) -> list[DumpRow]:
        """The rows without grad of a model of the policy's class, on other weights."""
        own, classes = set(map(weights_of, self.trained)), {call.layout.model for call in self.trained}
        calls = (call for call in self.beside if not call.record.grad and call.layout.model in classes)
        return rows_of(call for call in calls if weights_of(call) not in own)

    @cached_property
    def gaps(self) -> dict[tuple, float]:
        """For each set of weights that ran on the policy's inputs without grad, how far its output is from it."""
        policy = {tuple(row.input_digests().values()): row for row in self.rows}
        found: dict[tuple, float] = {}
        for row in rows_of(call for call in self.beside if not call.record.grad):
            if (inputs := tuple(row.input_digests().values())) in policy:
                weights = weights_of(row.event)
                found[weights] = max(found.get(weights, 0.0), output_distance(policy[inputs], row))
        return found

    @property
    def is_level(self) -> bool:
        """The other passes gave the policy's outputs, as a reference does until the first update."""
        return self.gap == 0

    @property
    def gap(self) -> float:
        return max(self.gaps.values(), default=math.inf)

    def is_nil(self, term: Term, gap: float) -> bool:
        """It is zero, or as near to zero as two passes with this gap leave it, where other kernels keep them apart."""
        if not (term.size and 0 < gap < math.inf):
            return term.size == 0
        output = sampled_output(self.rows[0])
        return output is not None and term.size <= STEEPEST * gap and max(term.size, 2 * gap) <= _SLIGHT * rms(output)

    def elements(self, ratio: Ratio) -> list[DumpRow | None]:
        """A row of each element's sample, where the capture kept one."""
        calls = [call for call in self.trained if call.record.seq in ratio.calls]
        found = placings(calls, len(ratio.pulled)) if len(calls) == len(ratio.calls) else []
        rows = {(row.record.seq, row.position): row for row in self.rows}
        return [rows[places[0]] if places else None for places in found[0]] if found else [None] * len(ratio.pulled)


def turns_of(run: Run, job: Job) -> Iterator[Turn]:
    calls: dict[Folder, list[Event]] = defaultdict(list)
    for sides in run.split:
        for event in sides.events["train"]:
            is_pass = event.record.kind == "call" and event.record.label != "ignore"
            if is_pass and event.folder in job.files and event not in sides.samplers.shown:
                calls[event.folder].append(event)
    for folder, own in calls.items():
        seqs, by_seq, start = [call.record.seq for call in own], {call.record.seq: call for call in own}, 0
        last: Turn | None = None
        for backward in job.files[folder].backwards:
            end = start if backward.seq is None else bisect_left(seqs, backward.seq)
            if trained := [by_seq[seq] for seq in backward.calls if seq in by_seq]:
                # One forward may have several backward passes, such as one for each term.
                again = last.beside if last and last.trained == trained else []
                yield (last := Turn(backward, trained, [*again, *(c for c in own[start:end] if c not in trained)]))
            start = end
