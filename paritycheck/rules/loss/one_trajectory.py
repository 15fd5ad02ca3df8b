"""one-trajectory: the samples of a group are copies of one trajectory."""

from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.rules.rule import Rule
from paritycheck.run.rows import DumpRow


def _check(case: Case) -> Iterator[Entry]:
    """Rows that are trained more often between two updates than they were sampled, beside siblings that never are."""
    judgement = case.judgement
    pairs = [pair for pair in judgement.matching.pairs if pair.left.record.grad]
    if judgement.matching.pairing.partners.missing_branches:
        return
    uses = Counter((pair.members, pair.left.record.optimizer_steps) for pair in pairs)
    repeated = [pair for pair in pairs if uses[pair.members, pair.left.record.optimizer_steps] > len(pair.members)]
    if not repeated:
        return
    trained = {row.key for row in case.rows[0] if row.record.grad}
    branches = judgement.matching.pairing.partners.branches

    def prompt(row: DumpRow) -> frozenset[tuple[int, ...]]:
        return frozenset(map(DumpRow.cond, branches[row]))

    def place(row: DumpRow) -> tuple:
        return prompt(row), row.timestep()

    untrained = Counter(place(row) for row in case.rows[1] if row.key not in trained)
    if crowding := [pair for pair in repeated if place(pair.recorded[1]) in untrained]:
        most = max(uses[pair.members, pair.left.record.optimizer_steps] // len(pair.members) for pair in crowding)
        siblings = sum(untrained[key] for key in {place(pair.recorded[1]) for pair in crowding})
        finding = Finding(
            cause=RULE.id,
            site=crowding[0].left.event.layout.slots[0].site,
            confidence="confirmed",
            summary=f"One trajectory is trained as {most} samples: {len(crowding)} train rows are such copies, while "
            f"{siblings} rollout rows of the same prompts and steps are never trained.",
            fix="Check that each output of a request comes back with its own trajectory.",
        )
        yield fault(finding, scope="run")


RULE = Rule(
    id="one-trajectory",
    needs="rollout",
    title="A group's samples are copies of one trajectory.",
    evidence="Rows are trained more often between two updates than they were sampled, while other samples of the "
    "same prompt and step are never trained. Their advantages then go to the wrong trajectory.",
    healthy="Training only some samples, or every sample several times, passes.",
    fix="Check that each output of a request comes back with its own trajectory.",
    checks=(_check,),
    rank=10,
)
