"""Lets the caller that knows whose error it is say so."""

from typing import Any


class prefixed:
    """A class, since a generator's context manager would show in the time of a small step."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, ValueError):
            raise ValueError(f"{self.name}: {error}") from None
