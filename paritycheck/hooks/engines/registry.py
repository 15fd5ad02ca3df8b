"""The engines that are known. A new one is a class that follows the Engine protocol, and a line here."""

from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.engines.omni.engine import Omni
from paritycheck.hooks.engines.protocol import Engine
from paritycheck.hooks.engines.sglang.engine import Sglang


def engines_for(capture: Capture) -> tuple[Engine, ...]:
    return Sglang(capture), Omni(capture)
