"""Whether the user has let a checkpoint's tokenizer code run. Not a setting, so no recipe can grant it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TRUSTED = ContextVar("trust_remote_code", default=False)


@contextmanager
def trusting(trust_remote_code: bool) -> Iterator[None]:
    before = TRUSTED.set(trust_remote_code is True)
    try:
        yield
    finally:
        TRUSTED.reset(before)
