"""How a message shows a value of the user's, which may be of any size."""

from __future__ import annotations

import reprlib
from typing import Any

from torch import Tensor

_LONGEST = 200  # characters


class _Short(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80

    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to write out a very long one."""
        return repr(x) if x.bit_length() < 200 else f"an integer of {x.bit_length()} bits"

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, Tensor) and x.numel() != 1:
            return f"a {x.dtype} tensor of shape {tuple(x.shape)}"
        return super().repr_instance(x, level)


def quoted(value: Any) -> str:
    """Its `repr`, with what is long left out."""
    text = _Short().repr(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
