"""What the built-in run adds to sglang's worker. In any other process this plugin does nothing."""


def register() -> None:
    pass
