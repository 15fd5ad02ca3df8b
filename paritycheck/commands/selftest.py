"""`paritycheck selftest`: try capture and replay on this machine's device."""

from importlib.util import find_spec
from typing import Annotated

import typer

from paritycheck.errors import InputError


def selftest(
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="Such as cuda:0 or cpu. [default: an idle GPU]")
    ] = None,
) -> None:
    """Check digests, casts, copies and the replay on a device, with torch alone. Exit 1 if a check fails."""
    if find_spec("torch") is None:
        raise InputError("selftest needs torch. Run it in the environment that trains, or: pip install torch")
    from paritycheck.replay.forward.devices import chosen_device
    from paritycheck.selftest.checks import machine, run_checks

    chosen, failed = chosen_device(device), 0
    print(f"{machine(chosen)}\n\n| Check | Result | Seen |\n|---|---|---|", flush=True)
    for outcome in run_checks(chosen):
        print(f"| {outcome.check} | {'ok' if outcome.passed else 'FAILED'} | {outcome.seen} |", flush=True)
        failed += not outcome.passed
    print(f"\n{failed} failed. Please report it, with all of this output." if failed else "\nAll checks passed.")
    raise typer.Exit(1 if failed else 0)
