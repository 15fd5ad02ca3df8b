"""Settings from inside a program."""

import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import psutil

from paritycheck.errors import InputError
from paritycheck.hooks.boot.launch import leave_marker, prepare
from paritycheck.hooks.boot.settings import Settings, budget_of

if TYPE_CHECKING:
    import torch


def _folder(out: Path | None, shared: bool) -> Path:
    """The ranks of one job share a folder. One that a finished process wrote is an old dump."""
    if out is None:
        return prepare(None)
    for folder in out.glob("process-*-*-*"):
        host, pid, _ = folder.name.removeprefix("process-").rsplit("-", 2)
        if not shared or (host == socket.gethostname() and pid.isdecimal() and not psutil.pid_exists(int(pid))):
            raise InputError(f"{out}: holds an earlier run, and a dump is never written over. Give a new folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        leave_marker(out)
    except OSError as error:
        raise InputError(f"{out}: cannot make a dump here ({error.strerror}). Give another folder.") from None
    return out.absolute()


def attach(
    model: "torch.nn.Module",
    out: str | os.PathLike[str] | None = None,
    *,
    side: Literal["train", "rollout"] | None = None,
    values: Literal["boundary", "sample", "all"] = "boundary",
    taps: Sequence[str] = (),
    roles: Sequence[str] = (),
    sites: Sequence[str] = (),
    rows: float = 1.0,
    budget: int | str | None = None,
    ops: Sequence[str] = (),
    loss: bool = True,
    every: int | None = None,
    keep: int | None = None,
) -> Path:
    """Record every later call of `model`, bare or under PEFT, DDP or torch.compile. Returns the dump's folder.

    The options are those of `paritycheck dump`. A process has one capture: if it has begun, by an earlier `attach` or
    under `paritycheck dump`, the model joins it, and only `side` and `taps` apply.
    """
    import torch

    from paritycheck.hooks.capture.process import place_in_job
    from paritycheck.hooks.frameworks.entries import users_entries
    from paritycheck.hooks.install import start
    from paritycheck.hooks.recorder.bound import reach_bound_forward
    from paritycheck.hooks.recorder.calls import active_calls
    from paritycheck.hooks.recorder.compiled import cover, unwrap

    if not isinstance(model, torch.nn.Module):
        raise InputError(f"attach needs a torch.nn.Module, not a {type(model).__name__}. Give it the DiT itself.")
    lists = taps, roles, sites, ops
    taps, roles, sites, ops = ((given,) if isinstance(given, str) else tuple(given) for given in lists)
    asked = Settings(
        "",
        side,
        values,
        taps=taps,
        roles=roles,
        sites=sites,
        rows=rows,
        budget=budget_of(budget, values),
        ops=ops,
        loss=loss,
        every=every,
        keep=keep,
    )
    calls = active_calls()
    if calls is None:
        asked = replace(asked, frameworks=users_entries())
        # The side is this model's own: another may be attached as the other side.
        folder = _folder(None if out is None else Path(out), shared=place_in_job()[1] > 1)
        calls = start(replace(asked, out=str(folder), side=None), discover=False)
    else:
        calls.sink.add_taps(asked.taps)
        calls.taps.add(asked.taps)
    instance = calls.watch(unwrap(model))
    instance.side = side or instance.side
    cover(model)
    reach_bound_forward(unwrap(model))
    calls.models.find_optimizers()
    return Path(calls.sink.settings.out)


def detach() -> Path | None:
    """End this process's capture, and take its hooks away. Returns the dump's folder, or None if there was no capture.

    What was recorded stays a whole dump. A later `attach` begins a new capture, in a new folder.
    """
    from paritycheck.hooks.capture.current import activate, active

    sink = active()
    activate(None)
    return None if sink is None else Path(sink.settings.out)


def tap(name: str, tensor: "torch.Tensor") -> "torch.Tensor":
    """Record a tensor as the site `tap.<name>` inside a DiT's call, or `step.<name>` outside one, and return it.

    Its first dimension is its rows. Without a capture it does nothing.
    """
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"tap {name!r} needs a tensor, not a {type(tensor).__name__}.")
    if not torch.compiler.is_compiling():
        from paritycheck.hooks.recorder.calls import record_tap

        record_tap(str(name), tensor)
    return tensor
