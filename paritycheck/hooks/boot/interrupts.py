"""Tell the program's own exceptions from the recorder's.

A signal handler runs between any two bytecodes of the main thread, so what it raises can surface inside a hook. That
exception, such as a watchdog's TimeoutError, belongs to the program.
"""

import signal
from types import FrameType


def raise_if_from_handler(error: BaseException) -> None:
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code in codes or _was_given_its_caller(trace.tb_frame):
            raise error
        trace = trace.tb_next


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler gets the frame that it interrupts. This knows one that has since put another in its place."""
    caller = frame.f_back
    values = [item for value in frame.f_locals.values() for item in (value if type(value) is tuple else (value,))]
    return caller is not None and any(value is caller for value in values)
