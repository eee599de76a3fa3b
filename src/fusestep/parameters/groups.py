"""Parameter groups, in which an option that is not set reads as its default."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from typing import Any

PART = "fusestep:part"  # the key of a group that says which of several rules it follows


class Group(dict[str, Any]):
    unset: Mapping[str, Any] = {}

    def __missing__(self, key: str) -> Any:
        return self.unset[key]


class GroupView(UserDict[str, Any], Group):  # type: ignore[misc]
    """Over a dict that the user wrote. They may go on using that dict, as with torch.optim."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Group, (self.data,), {"unset": self.unset}


def as_group(given: dict[str, Any], unset: Mapping[str, Any]) -> Group:
    group = given if isinstance(given, Group) else GroupView(given)
    group.unset = unset
    return group
