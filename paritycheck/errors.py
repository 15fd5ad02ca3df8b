"""The error that reaches users as a message and exit code 2."""


class InputError(ValueError):
    """Input that cannot be used. The message names the file, the cause and the next step."""
