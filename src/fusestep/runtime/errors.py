"""Lets the caller that knows whose error it is say so."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def prefixed(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
