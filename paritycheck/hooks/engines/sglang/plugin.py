"""sglang's plugin entry point. It reaches the engine's workers even where PYTHONPATH and .pth files do not."""

from paritycheck.hooks.boot.startup import install


def register() -> None:
    install()
