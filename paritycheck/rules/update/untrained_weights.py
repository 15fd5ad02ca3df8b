"""Gradients that are not finite, and weights that never get one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from paritycheck.result import Finding
from paritycheck.rules.loss.outcome import Outcome, counted, listed
from paritycheck.run.jobs import Job, JobUpdate, Whole

GRADIENT_SITE = "gradient"
_UNDERFLOW_WARNING = 0.1
_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.*)")
# A joint block's last text states feed nothing, nor do the layers that only make them.
_TEXT_OUTPUT = re.compile(r"add_q_proj|norm_added_q|to_add_out|txt_mlp|txt_norm2|ff_context|norm2_context")
_SCALE = "If the backward pass runs in fp16, scale the loss, as GradScaler does."


def judge_gradients(job: Job, outcome: Outcome) -> None:
    _not_finite(job, outcome)
    # In a step that nothing was computed for, all weights are alike.
    live = [update for update in job.updates if update.is_whole and update.norm]
    backwards = [backward for files in job.files.values() for backward in files.backwards]
    flushed, elements = (sum(backward.underflow[at] for backward in backwards) for at in (0, 1))
    if flushed > _UNDERFLOW_WARNING * elements > 0:
        outcome.warnings.append(
            f"gradient: {flushed / elements:.0%} of the gradient at the DiT's output underflows to zero in fp16. "
            "Scale the loss, as GradScaler does."
        )
    if live and (starved := _starved(live)):
        outcome.warnings.append(
            f"gradient: {len(starved)} of {counted(len(live[0].weights), 'trained weight')} had no gradient, or one of "
            f"zero, in every update, while others had one: {listed(starved)}. Look for a detach() or a no_grad() on "
            f"their path, or freeze them if they are not meant to train. {_SCALE}"
        )
    numbers = {update.number for update in job.updates if update.is_whole}
    # A zero advantage or clipping can leave a loss with no gradient to give.
    pulling = [b for b in backwards if b.update in numbers and (not b.ratios or any(any(r.pulled) for r in b.ratios))]
    missing = all(part.gradient is None for u in job.updates for own in u.ranks.values() for part in own.values())
    if not live and pulling and (missing or any(backward.ratios for backward in pulling)):
        outcome.warnings.append(
            "gradient: the loss had a gradient, and no weight had one at any update. Check that the optimizer holds "
            f"the weights that the DiT uses, and that zero_grad() comes after step(). {_SCALE}"
        )


def _not_finite(job: Job, outcome: Outcome) -> None:
    for update in job.updates:
        parts = [(rank, part) for rank, own in sorted(update.ranks.items()) for part in own.values()]
        # Some optimizers look for themselves, and leave the weights as they are.
        moved = {rank for rank, part in parts if part.before != part.after}
        if names := list(dict.fromkeys(part.name for rank, part in parts if part.norm is None and rank in moved)):
            finding = Finding(
                cause="gradient",
                site=GRADIENT_SITE,
                sites=(GRADIENT_SITE,),
                confidence="confirmed",
                summary=f"The gradient of {counted(len(names), 'weight')} holds NaN or infinity at update "
                f"{update.number}, and the optimizer applied it: {listed(names)}.",
                fix="Look for a std of zero in the advantages or in the step, and for an overflow in fp16. "
                "Skip a step whose gradient is not finite, as GradScaler does.",
            )
            outcome.fail(f"A gradient that is not finite reached update {update.number}", finding)
            return


def _starved(updates: list[JobUpdate]) -> list[str]:
    fed = {name for update in updates for name, weight in update.weights.items() if weight.norm}
    blamed = dict.fromkeys(name for update in updates for name in _unexcused(update.weights) if name not in fed)
    last: dict[str, int] = defaultdict(int)
    for block in filter(None, map(_BLOCK.fullmatch, (*fed, *blamed))):
        last[block[1]] = max(last[block[1]], int(block[2]))

    def is_unused(name: str) -> bool:
        block = _BLOCK.fullmatch(name)
        in_last_block = block is not None and int(block[2]) == last[block[1]] and bool(_TEXT_OUTPUT.search(name))
        # A loss on the video leaves the audio's layers out, and of two DiTs one may have none of the trained steps.
        return in_last_block or "audio" in name or _dit_of(name) not in trained

    trained = set(map(_dit_of, fed))
    return [name for name in blamed if not is_unused(name)]


def _dit_of(name: str) -> str:
    return name.partition(".")[0] if name.startswith("(DiT ") else ""


def _unexcused(weights: Mapping[str, Whole]) -> Iterator[str]:
    """A matrix of zeros passes no gradient back: to its own A if it is LoRA's B, and otherwise to anything."""
    gated = any(w.was_zero and w.parts[0].matrix and w.norm and "lora_B" not in name for name, w in weights.items())
    for name, weight in weights.items():
        partner = weights.get(name.replace("lora_A", "lora_B")) if "lora_A" in name else None
        reached = any(part.gradient is not None for part in weight.parts)
        if weight.parts[0].named and not (partner and partner.was_zero) and not (gated and reached):
            yield name
