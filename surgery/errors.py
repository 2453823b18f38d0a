"""The one exception that callers are meant to catch."""


class SurgeryError(Exception):
    """A fault in the input or the machine. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
