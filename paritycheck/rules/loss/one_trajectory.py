"""What spoils training although both sides agree bit for bit. Each warning has its size and its fix."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from paritycheck.dump.ending import outcome
from paritycheck.dump.reader import Event
from paritycheck.dump.sites import OUTPUT
from paritycheck.measure.case import Case
from paritycheck.rules.coverage.incomplete import trainer_endings
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import DumpRow

# Of the samples, before any update.
_MOST_CLIPPED = 0.01


def warnings(case: Case) -> tuple[str, ...]:
    checks = (_clipped_by_rounding, _one_trajectory, _unmoved_output, _dormant_scale) if case.is_training else ()
    return tuple(warning for check in (*checks, _capped) for warning in check(case))


def where_it_stopped(case: Case) -> str | None:
    """For the verdict's own line."""
    pairing = case.judgement.matching.pairing
    capped = [folder for sides in pairing.split for folder in sides.dump.folders if folder.capped]
    if capped:
        calls = min(sum(event.record.kind == "call" for event in folder.events) for folder in capped)
        return f"up to call {calls}, where the budget stopped the capture"
    for ending in trainer_endings(pairing):
        if (how := outcome(ending)) in ("stopped", "running"):
            calls = max(Counter(event.folder for event in pairing.events[0] if event.record.kind == "call").values())
            return f"up to call {calls}, where the run " + ("was stopped" if how == "stopped" else "has got so far")
    return None


def _capped(case: Case) -> Iterator[str]:
    folders = [folder for sides in case.judgement.matching.pairing.split for folder in sides.dump.folders]
    if capped := [folder for folder in folders if folder.capped]:
        kinds = Counter(event.record.kind for event in min(capped, key=lambda folder: len(folder.events)).events)
        yield (
            f"Capture stopped before the run did: the byte budget was spent after {kinds['call']} calls and "
            f"{kinds['update']} updates, and nothing later was checked. Raise --budget, or thin the capture with "
            "--rows."
        )


def _clipped_by_rounding(case: Case) -> Iterator[str]:
    gap = case.log_prob
    if gap is not None and gap.latent_clipfrac is not None and gap.latent_clipfrac > _MOST_CLIPPED:
        yield (
            f"The next latent is rounded after it was scored. That alone puts {gap.latent_clipfrac:.0%} of the samples "
            f"outside the clip range of {gap.clip_range:g} before any update. Keep the latents in fp32, round them "
            "before they are scored, or have the trainer recompute its old log-probs."
        )


def _one_trajectory(case: Case) -> Iterator[str]:
    """Rows that are trained more often between two updates than they were sampled, beside siblings that never are."""
    judgement = case.judgement
    pairs = [pair for pair in judgement.matching.pairs if pair.left.record.grad]
    if judgement.matching.pairing.partners.missing_branches:
        return
    uses = Counter((id(pair.members), pair.left.record.optimizer_steps) for pair in pairs)
    repeated = [pair for pair in pairs if uses[id(pair.members), pair.left.record.optimizer_steps] > len(pair.members)]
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
        most = max(uses[id(pair.members), pair.left.record.optimizer_steps] // len(pair.members) for pair in crowding)
        siblings = sum(untrained[key] for key in {place(pair.recorded[1]) for pair in crowding})
        yield (
            f"One trajectory is trained as {most} samples: {len(crowding)} train rows are such copies, while "
            f"{siblings} rollout rows of the same prompts and steps are never trained. Check that each output of a "
            "request comes back with its own trajectory."
        )


def _weights_in_use(call: Event) -> dict[tuple[str, str], str]:
    """The digests of the parameters that can move the output, in the dtype that autocast gives them."""
    weights = [weight for weight in call.folder.weights(call.record.weights) if not weight.buffer]
    dormant = {weight.module for weight in weights if weight.name == "lora_B" and weight.zero}
    return {
        (weight.module, weight.name): weight.casts.get(call.record.autocast or "", weight.digest)
        for weight in weights
        if not (weight.name == "lora_A" and weight.module in dormant)
    }


def _unmoved_output(case: Case) -> Iterator[str]:
    for side, rows in zip(case.sides, case.rows, strict=True):
        first: dict[tuple, Event] = {}
        repeats: dict[tuple, list[tuple[Event, Event]]] = defaultdict(list)
        for row in rows if len({row.record.weights for row in rows}) > 1 else ():
            if (
                (output := row.site(OUTPUT)) is None
                or case.judgement.rows[row] is Disposition.IGNORED
                or row.record.weights is None
            ):
                continue
            record = row.record
            earlier = first.setdefault(
                (row.event.folder, record.instance, record.adapters, row.key, output.digest), row.event
            )
            if earlier.record.weights != record.weights:
                repeats[row.event.folder, earlier.record.weights, record.weights].append((earlier, row.event))
        unmoved = changed = 0
        for calls in repeats.values():
            before, after = map(_weights_in_use, calls[0])
            if count := sum(after.get(name, digest) != digest for name, digest in before.items()):
                unmoved, changed = unmoved + len(calls), max(changed, count)
        if unmoved:
            yield (
                f"The weights changed and the output did not: {unmoved} {side} rows repeat an earlier output bit for "
                f"bit, although {changed} parameters had other values. A KL term between the two is then zero. "
                "Autocast keeps its casts of the weights until its outermost block ends: call "
                "torch.clear_autocast_cache() after each swap, or pass cache_enabled=False."
            )


def _dormant_scale(case: Case) -> Iterator[str]:
    found: dict[str, tuple[float, float]] = {}
    for group in {group.plan: group for group in case.judgement.matching.groups}.values():
        scales = []
        for row, rename in zip((group.pairs[0].left, group.pairs[0].right), group.plan.renames, strict=True):
            weights = row.event.folder.weights(row.record.weights)
            zero = {weight.module for weight in weights if weight.name == "lora_B" and weight.zero}
            adapters = ((module.path, module.lora) for module in row.event.layout.modules if module.path in zero)
            scales.append({rename(path): lora.scale for path, lora in adapters if lora and lora.state != "off"})
        both = {path: (scale, scales[1][path]) for path, scale in scales[0].items() if path in scales[1]}
        found |= {
            path: (ours, theirs) for path, (ours, theirs) in both.items() if abs(ours - theirs) > 1e-6 * abs(ours)
        }
    if found:
        path, (ours, theirs) = next(iter(found.items()))
        yield (
            f"The LoRA scale is {case.both(f'{ours:g}', f'{theirs:g}')} in {len(found)} layers, such as {path}. That "
            "changes nothing while B is zero, and the sides will differ after the first update. Use one alpha / rank "
            "and one strength on both."
        )
