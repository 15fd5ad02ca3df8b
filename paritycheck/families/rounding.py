"""How a family makes diffusers' DiT round where sglang's does."""

from collections.abc import Callable
from types import MethodType
from typing import Any


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """`forward` takes the module first, and can reach the original as `type(module).forward`."""
    # A bound method, unlike a closure, follows the module into a deep copy.
    module.forward = MethodType(forward, module)
