"""The engines that are known. A new one is a class that follows the Engine protocol, and a line here."""

from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.engines.omni.engine import Omni
from paritycheck.hooks.engines.protocol import Engine
from paritycheck.hooks.engines.sglang.engine import Sglang


def engines_for(patches: Patches) -> tuple[Engine, ...]:
    return Sglang(patches), Omni(patches)
