"""Arguments and exit codes: the only code that prints or exits."""

__all__ = ["main"]


def main() -> None:
    """Run the command line."""
    from paritycheck.commands.app import run

    run()
