"""An engine's settings and known arithmetic, where they bear on a finding's fix."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from paritycheck.dump.engines import VLLM_OMNI, engine_of
from paritycheck.dump.schema import Layout
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import Symptom, UnequalInput, UnequalRoot
from paritycheck.pairing.implementations import family_between
from paritycheck.result import Finding
from paritycheck.rules.forward.caches import Switch, caches_on

_ACCUMULATES = "vLLM-Omni adds the adapter's product to the layer's output before it rounds it, and PEFT after."


def name_switches(case: Case, symptom: Symptom, finding: Finding) -> Finding:
    """Put what the engine's own settings could change before the finding's general advice."""
    switches: list[Switch] = []
    if isinstance(symptom, UnequalRoot) and finding.cause in ("kernel", "compute-dtype", "unknown"):
        layouts = symptom.view.pair.left.event.layout, symptom.view.pair.right.event.layout
        switches = [switch for layout in _unlike(*layouts) for switch in _fast_paths(layout)]
        if finding.cause != "unknown" and case.is_training:
            switches += _known_arithmetic(symptom, *layouts)
    elif isinstance(symptom, UnequalInput) and finding.cause == "padding":
        # A graph has one shape, so the engine pads the prompt to it.
        switches = [*_graphs(symptom.view.pair.right.event.layout)]
    if not switches:
        return finding
    settings = case.settings({key: value for switch in switches for key, value in switch.settings.items()})
    fix = " ".join([*dict.fromkeys(switch.fix for switch in switches), finding.fix])
    return replace(finding, fix=fix, settings=finding.settings or settings)


def _unlike(left: Layout, right: Layout) -> list[Layout]:
    """Between two runs of one engine, a switch that both have is no reason."""
    return [] if [*_fast_paths(left)] == [*_fast_paths(right)] else [left, right]


def _fast_paths(layout: Layout) -> Iterator[Switch]:
    flags = layout.flags
    if (quality := flags.get("quality")) != (unfused := flags.get("unfused_quality")):
        fix = f'sglang ran with quality="{quality}", which fuses operators: request quality="{unfused}".'
        yield Switch(fix, {"rollout.args.quality": str(unfused)})
    yield from caches_on(layout)
    yield from _graphs(layout)
    if flags.get("enforce_eager") is False:
        fix = "vLLM-Omni compiles its blocks where it can: start it with enforce_eager=True."
        yield Switch(fix, {"engine.args.enforce_eager": "true"})


def _graphs(layout: Layout) -> Iterator[Switch]:
    if layout.flags.get("breakable_cuda_graph"):
        fix = "sglang ran with CUDA graphs: start it with --enable-breakable-cuda-graph false."
        yield Switch(fix, {"engine.args.enable_breakable_cuda_graph": "false"})


def _known_arithmetic(symptom: UnequalRoot, left: Layout, right: Layout) -> Iterator[Switch]:
    unit, family = symptom.root.unit, family_between(left, right)
    if family is None or engine_of(left) is not None or unit.left.module is None:
        return
    known = next((text for glob, text in family.differences.items() if fnmatchcase(unit.path, glob)), None)
    up = unit.right.weights.get("lora_B")
    if up and not up.facts.zero and engine_of(right) == VLLM_OMNI:
        known = _ACCUMULATES
    # A module with a forward of its own has been changed already.
    if known and family.match_rounding and "forward" not in unit.left.module.settings:
        call = f'family_named("{family.name}").on("{engine_of(right)}").match_rounding(dit)'
        yield Switch(f"{known} paritycheck.families.{call} makes the trainer follow.", {"train.match_rounding": "true"})
