"""Each backward pass with the calls that it trained, and the other passes that the trainer ran for it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from paritycheck.dump.loss import Backward, Ratio
from paritycheck.dump.opened import Event, Folder
from paritycheck.dump.sites import OUTPUT
from paritycheck.measure.loss.placing import placings
from paritycheck.run.jobs import Job
from paritycheck.run.rows import DumpRow, rows_of
from paritycheck.run.run import Run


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
    def agreement(self) -> dict[tuple, bool]:
        """For each set of weights that ran on the policy's inputs without grad, whether it gave the policy's bits."""
        policy = {tuple(row.input_digests().values()): _output(row) for row in self.rows}
        found: dict[tuple, bool] = {}
        for row in rows_of(call for call in self.beside if not call.record.grad):
            if (inputs := tuple(row.input_digests().values())) in policy:
                weights = weights_of(row.event)
                found[weights] = found.get(weights, True) and policy[inputs] == _output(row)
        return found

    @property
    def is_level(self) -> bool:
        """The other passes gave the policy's outputs, as a reference does until the first update."""
        return bool(self.agreement) and all(self.agreement.values())

    def elements(self, ratio: Ratio) -> list[DumpRow | None]:
        """A row of each element's sample, where the capture kept one."""
        calls = [call for call in self.trained if call.record.seq in ratio.calls]
        found = placings(calls, len(ratio.pulled)) if len(calls) == len(ratio.calls) else []
        rows = {(row.record.seq, row.position): row for row in self.rows}
        return [rows[places[0]] if places else None for places in found[0]] if found else [None] * len(ratio.pulled)


def _output(row: DumpRow) -> int | None:
    return None if (output := row.site(OUTPUT)) is None else output.digest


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
