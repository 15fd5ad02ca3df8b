"""Build and take apart the names of sites. docs/dump-format.md lists their forms.

`input.x` is an argument of the DiT, `m` a module's output, `m[1]` one of several, `m#2` that of its second call, `m(x)`
its argument, `m@3:op` an operator's result inside it, `output` the DiT's result, and `step.x` a tensor of the step.
"""

_INPUT, _STEP = "input.", "step."

LATENT, TIMESTEP = "input.hidden_states", "input.timestep"
OUTPUT = "output"
SAMPLE, GUIDED, MEAN, STD = "step.sample", "step.model_output", "step.mean", "step.std"
NEXT, DRAWN, LOG_PROB = "step.prev_sample", "step.drawn", "step.log_prob"
SIGMA, SIGMA_NEXT, SIGMAS = "step.sigma", "step.sigma_next", "step.sigmas"


def input_site(argument: str) -> str:
    return _INPUT + argument


def output_site(index: int) -> str:
    return item_site(OUTPUT, index) if index else OUTPUT


def step_site(name: str) -> str:
    return _STEP + name


def usual_site(name: str) -> str:
    """A tensor of a step as the usual names give it, where the frameworks' table reads the step otherwise."""
    return argument_site("usual", name)


def tap_site(name: str) -> str:
    return f"tap.{name}"


def item_site(site: str, index: int) -> str:
    return f"{site}[{index}]"


def member_site(site: str, key: object) -> str:
    return f"{site}.{key}"


def repeated_site(path: str, count: int) -> str:
    """The name of a module's `count`th call within one forward, from 1."""
    return f"{path}#{count}" if count > 1 else path


def argument_site(call: str, argument: str) -> str:
    return f"{call}({argument})"


def operator_site(call: str, index: int, operator: str) -> str:
    return f"{call}@{index}:{operator}"


def is_input(site: str) -> bool:
    return site.startswith(_INPUT)


def is_step(site: str) -> bool:
    return site.startswith(_STEP)


def is_output(site: str) -> bool:
    """Whether it is a result of the DiT itself."""
    return without_item(site) == OUTPUT


def input_name(site: str) -> str:
    return site.removeprefix(_INPUT)


def without_item(site: str) -> str:
    return site.partition("[")[0]


def within_module(site: str, module: str) -> str:
    """What follows the module's path, such as `(x)` or `#2[0]`."""
    return site.removeprefix(module)


def in_module(site: str, module: str, other: str) -> str:
    """The same site, with its module under another path."""
    return other + within_module(site, module) if module and site.startswith(module) else site


def argument_name(site: str) -> str:
    return site.rpartition("(")[2].removesuffix(")")


def operator_name(site: str) -> str:
    return site.rpartition(":")[2]


def parent_of(path: str) -> str:
    """The path of the module around this one; empty for the DiT itself."""
    return path.rpartition(".")[0]


def lies_in(path: str, around: str) -> bool:
    """Whether a module is the one at `around`, or lies inside it."""
    return f"{path}.".startswith(f"{around}.")


def in_any_block(site: str) -> str:
    """The name that the same place has in every block: the path without its numbers."""
    return ".".join(part for part in site.split(".") if not part.isdigit())
