"""Run a program under capture, as a fork of one process that has already imported torch and diffusers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from paritycheck.hooks.boot.launch import leave_marker
from paritycheck.hooks.boot.settings import Settings

LOOP_TAP, PAIR_TAP = "tests.labs.loop:sde_step", "tests.labs.pair:sde_step"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.labs.warm"])


def _child(settings, program, args, kwargs):
    from paritycheck.hooks.install import start

    start(settings, discover=True)
    return program(*args, **kwargs)


def captured(out, program, *args, capture=None, **kwargs):
    """Call `program` as `paritycheck dump --out OUT` would run it, and return its result. `capture` has the options."""
    out.mkdir(parents=True, exist_ok=True)
    leave_marker(out)
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_child, Settings(str(out), **(capture or {})), program, args, kwargs).result()


# The programs are imported in the child, so that the process which compares needs no diffusers.


def loop(mode, kernels=None, **options):
    from tests.labs.kernels import use
    from tests.labs.loop import run

    use(kernels)
    return run(mode, **options)


def pair(side, faults, path):
    from tests.labs.pair import run

    return run(side, faults, path)


def zoo(name, *options):
    from tests.labs.zoo import run

    return run(name, *options)


def nft(kernels=None, **options):
    from tests.labs.kernels import use
    from tests.labs.nft import run

    use(kernels)
    return run(**options)


def sequence(**options):
    from tests.labs.sequence import run

    return run(**options)


def dump_loop(folder, *, split=False, tapped=True, capture=None, program=loop, **options):
    """The loop in one process, or as a rollout and a trainer. Returns the dumps, and the loop's own on-policy gaps."""
    capture = {"taps": (LOOP_TAP,) * tapped, **(capture or {})}
    modes = ("rollout", "train") if split else ("both",)
    file = str(folder / "trajectories.pt")
    gaps = [captured(folder / mode, program, mode, capture=capture, file=file, **options) for mode in modes]
    return [folder / mode for mode in modes], gaps[-1]


def dump_pair(folder, faults, *, tapped=True, **capture):
    """The two dumps, and the trainer's own figures."""
    dumps = [folder / "rollout", folder / "train"]
    for out in dumps:
        options = {"side": out.name, "taps": (PAIR_TAP,) * tapped, **capture}
        truth = captured(out, pair, out.name, faults, folder / "trajectories.pt", capture=options)
    return dumps, truth
