"""The error that reaches users as a message and exit code 2."""


class InputError(ValueError):
    """Input that cannot be used. The message names the file, the cause and the next step."""


def too_new(path: object, version: int, newest: int) -> InputError:
    return InputError(
        f"{path}: this file is newer than this paritycheck. It has format {version}, and this release reads formats "
        f"up to {newest}. Upgrade paritycheck."
    )
