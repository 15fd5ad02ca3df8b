"""Record the calls of one step function."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paritycheck.hooks.capture.current import current, fail, guards_steps, note
from paritycheck.hooks.capture.sink import STEPS
from paritycheck.hooks.engines.protocol import Engine, row_fraction
from paritycheck.hooks.frameworks.entries import Step
from paritycheck.hooks.frameworks.reading import read_arguments, read_results, read_schedule, read_settings
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.hooks.tensors.steps import add_tensors, open_step, write_step


@dataclass(eq=False)
class Tap:
    # MODULE:FUNCTION, as the user gave it if they did.
    name: str
    step: Step
    asked: bool
    engines: tuple[Engine, ...]
    # The function took the place of a tapped one, which it may only pass its arguments to.
    replaces: bool = False


class _Recorded(threading.local):
    steps = 0


_recorded = _Recorded()


@dataclass(frozen=True)
class _Open:
    """A call whose arguments are recorded."""

    bound: inspect.BoundArguments
    # Results that the caller did not ask for.
    extra: frozenset[str]
    # It takes the function's result, and what the caller gets of it.
    finish: Callable[[Any, Any], None]


@guards_steps
def _open(tap: Tap, function: Callable[..., Any], args: Any, kwargs: Any) -> _Open | None:
    sink = current()
    if sink is None or torch._C._current_graph_task_id() != -1 or not sink.has_room():
        return None
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        # The call itself is about to raise this.
        return None
    bound.apply_defaults()
    name, step = tap.name.replace(":", "."), tap.step
    arguments = {**kwargs, **bound.arguments}
    known = read_arguments(step, arguments)
    sample, output, given = known["sample"], known["model_output"], known["prev_sample"]
    if not (isinstance(sample, Tensor) and isinstance(output, Tensor) and sample.dim() and len(sample)):
        if tap.replaces:
            return None
        problem = f"{name} has no tensors called sample and model_output"
        if tap.asked:
            fail(f"the tap {problem}; tap another function, or use tap()", STEPS)
        else:
            note(f"A step was left out: {problem}.")
        return None
    # verl-omni's step runs inside an engine, which knows the request and how it is sharded.
    parallel = {axis: part for engine in tap.engines for axis, part in engine.parallel().items()}
    context = {key: value for engine in tap.engines for key, value in engine.circumstances(False).items()}
    sink.settle(sample.device, row_fraction(sink.settings.rows, parallel))
    sheet = open_step(sink, len(sample), sample, sink.process.row_fraction)
    with unobserved():
        settings = read_settings(step, known)
    add_tensors(sheet, _given(step, known, len(sample)))
    # A standard that was recorded with --tap, before the step had an entry, pins what the usual names gave.
    usual = Step(function=step.function)
    if usually := read_arguments(usual, arguments) if tap.asked and step != usual else None:
        add_tensors(sheet, _given(usual, usually, len(sample)), judged=False)

    steps_before = _recorded.steps

    @guards_steps
    def finish(result: Any, as_asked: Any) -> None:
        if tap.replaces and _recorded.steps != steps_before:
            return
        _recorded.steps += 1
        add_tensors(sheet, _returned(step, known, result, sample))
        if usually:
            add_tensors(sheet, _returned(usual, usually, as_asked, sample), judged=False)
        write_step(sheet, name, settings, parallel, grad=output.requires_grad, drew=given is None, **context)

    return _Open(bound, _request(step, bound), finish)


def _given(step: Step, known: Mapping[str, Any], batch: int) -> dict[str, Any]:
    with unobserved():
        return {"sample": known["sample"], "model_output": known["model_output"], **read_schedule(step, known, batch)}


def _returned(step: Step, known: Mapping[str, Any], result: Any, sample: Tensor) -> dict[str, Any]:
    results = read_results(step, result, sample)
    # What the function returns is what it scored, after any rounding of its own.
    scored = results.get("prev_sample")
    ordered = {key: results.get(key) for key in ("mean", "std", "log_prob")}
    return ordered | {"prev_sample": known["prev_sample"] if scored is None else scored}


def _request(step: Step, bound: inspect.BoundArguments) -> frozenset[str]:
    extra: list[str] = []
    for argument, results in step.requests.items():
        if isinstance(listed := bound.arguments.get(argument), list | tuple):
            lacking = [result for result in results if result not in listed]
            bound.arguments[argument] = [*listed, *lacking]
            extra += lacking
    return frozenset(extra)


@guards_steps
def _without(result: Any, extra: frozenset[str]) -> Any:
    if not isinstance(result, Mapping) or extra.isdisjoint(result):
        return result
    return type(result)(**{name: value for name, value in result.items() if name not in extra})


def tapped(tap: Tap, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        call = None if torch.compiler.is_compiling() else _open(tap, function, args, kwargs)
        if call is None:
            return function(*args, **kwargs)
        if call.extra:
            args, kwargs = call.bound.args, call.bound.kwargs
        result = function(*args, **kwargs)
        as_asked = _without(result, call.extra)
        as_asked = result if as_asked is None else as_asked
        call.finish(result, as_asked)
        return as_asked

    step._paritycheck_tap = step, tap  # type: ignore[attr-defined]
    return step


def tap_of(function: Any) -> Tap | None:
    """`functools.wraps` copies the mark to the program's own wrappers, so the mark names its function."""
    marked, tap = getattr(function, "_paritycheck_tap", (None, None))
    return tap if marked is getattr(function, "__func__", function) else None
