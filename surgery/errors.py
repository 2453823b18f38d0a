"""The one exception that callers are meant to catch."""

import re

# A library's error may quote a request, and a user may paste a token in the wrong place.
_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=Bearer )[^'\"]+|(?<=://)[^/@\s]+(?=@)")
SEE_INSPECT = "`surgery inspect` lists the conversions that suit it."


class SurgeryError(Exception):
    """A fault in the input or the machine. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(_SECRET.sub("***", message))


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
