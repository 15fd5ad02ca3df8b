"""untrained-weights: the optimizer holds weights that never get a gradient, while others do."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile

from paritycheck.dump.sites import lies_in, parent_of
from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, note, warning
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import GRADIENT_SITE, SCALE_THE_LOSS, for_each_job
from paritycheck.run.jobs import Job, JobUpdate, Whole
from paritycheck.words import counted, listed

_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.*)")
_OF_A_LAYER = re.compile(r"\.(weight|bias)$|lora_")
# A joint block's last text states feed nothing, nor do the layers that only make them.
_TEXT_OUTPUT = re.compile(r"add_q_proj|norm_added_q|to_add_out|txt_mlp|txt_norm2|ff_context|norm2_context")


def _check(case: Case, job: Job) -> Iterator[Entry]:
    # In a step that nothing was computed for, all weights are alike.
    live = [update for update in job.updates if update.is_whole and update.norm]
    fed = {name for update in live for name, weight in update.weights.items() if weight.norm}
    blamed = [*dict.fromkeys(name for update in live for name in _unexcused(update.weights) if name not in fed)]
    if not blamed:
        return
    last: dict[str, int] = defaultdict(int)
    for block in filter(None, map(_BLOCK.fullmatch, (*fed, *blamed))):
        last[block[1]] = max(last[block[1]], int(block[2]))
    in_last_block = {name for name in blamed if (b := _BLOCK.fullmatch(name)) and int(b[2]) == last[b[1]]}
    # A loss on the video leaves the audio's layers out, and of two DiTs one may have none of the trained steps.
    trained = set(map(_dit_of, fed))
    starved = [
        name
        for name in blamed
        if not (name in in_last_block and _TEXT_OUTPUT.search(name))
        and "audio" not in name
        and _dit_of(name) in trained
    ]
    # A pad token, or a constant that is stored as a parameter, belongs to no layer that is seen to run.
    bare = [name for name in starved if not _OF_A_LAYER.search(name)]
    if not (starved := [name for name in starved if name not in bare and not _has_zero_input(name, live, fed)]):
        if bare:
            yield note(RULE.id, f"These weights had no gradient; the forward may not use them: {listed(bare)}.", "loss")
        return
    modules, ran = _modules(job)
    homes = {name: _home(name, modules) for name in starved}
    idle = {name for name, home in homes.items() if home and not any(lies_in(path, home) for path in ran)}
    # What follows a dead end, such as the last norm of a text stream, feeds nothing either.
    ends = {homes[name] for name in starved if name in in_last_block}
    later = [*dropwhile(lambda path: path not in ends, ran)]
    dead_ends = in_last_block | {name for name in starved if homes[name] in later and not _BLOCK.fullmatch(name)}
    cut_off = [name for name in starved if name not in idle and name not in dead_ends]
    names = cut_off or starved
    summary = (
        f"{len(names)} of {counted(len(live[0].weights), 'trained weight')} had no gradient, or one of zero, in every "
        f"update, while others had one: {listed(names)}."
    )
    fix = (
        "Look for a detach() or a no_grad() on their path, or freeze them if they are not meant to train. "
        + SCALE_THE_LOSS
    )
    finding = Finding(
        cause=RULE.id, site=homes[names[0]] or GRADIENT_SITE, confidence="confirmed", summary=summary, fix=fix
    )
    if cut_off:
        yield fault(finding)
    else:
        summary += " Either the output has no use for their layers, which is harmless, or their path is cut."
        yield warning(replace(finding, confidence="likely", summary=summary))


def _has_zero_input(name: str, live: Sequence[JobUpdate], fed: set[str]) -> bool:
    """As an expert has that was sent no token, and a layer whose bias alone has a gradient."""
    is_reached = any(name in update.weights and update.weights[name].was_reached for update in live)
    return is_reached and ("experts." in name or f"{name.removesuffix('.weight')}.bias" in fed)


def _modules(job: Job) -> tuple[set[str], list[str]]:
    """The modules whose calls capture can see, and those that it saw run, in their order."""
    tables = {e.table for f in job.files if not f.process.site_filter for e in f.events if not e.record.compiled}
    modules = {module.path for table in tables for module in table.layout.modules}
    return modules, [*dict.fromkeys(slot.module for table in tables for slot in table.layout.slots)]


def _home(name: str, modules: set[str]) -> str:
    """The module that holds a weight."""
    path = name.removeprefix(f"{_dit_of(name)}.")
    while path and path not in modules:
        path = parent_of(path)
    return path


def _dit_of(name: str) -> str:
    return name.partition(".")[0] if name.startswith("(DiT ") else ""


def _unexcused(weights: Mapping[str, Whole]) -> Iterator[str]:
    """A matrix of zeros passes no gradient back: to its own A if it is LoRA's B, and otherwise to anything."""
    gated = any(w.was_zero and w.parts[0].matrix and w.norm and "lora_B" not in name for name, w in weights.items())
    for name, weight in weights.items():
        partner = weights.get(name.replace("lora_A", "lora_B")) if "lora_A" in name else None
        if weight.parts[0].named and not (partner and partner.was_zero) and not (gated and weight.was_reached):
            yield name


RULE = Rule(
    id="untrained-weights",
    needs="training",
    title="Some weights never get a gradient, while others do.",
    evidence="A weight that the optimizer holds has a missing or zero gradient in every captured update, although "
    "its module ran.",
    healthy="LoRA's A is excused while its B is zero, as are weights behind another matrix of zeros. "
    "So are parameters outside any layer, such as a pad token, idle experts, audio layers and an unused second model. "
    "A layer that never ran, "
    "or one in the last block whose result may feed nothing, gets a warning.",
    fix="Look for a `detach()` or a `no_grad()` on their path, or freeze them.",
    checks=(for_each_job(_check),),
    rank=40,
)
