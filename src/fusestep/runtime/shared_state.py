"""One state for all tensors has one copy, and can follow only one set of hyper-parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from fusestep.compiler.compilation import CompiledRule
from fusestep.compiler.settings import Settings, slot_of
from fusestep.language.graph import INPUTS, in_order


def check_agreement(uses: Iterable[tuple[int, CompiledRule]], settings: Sequence[Settings]) -> None:
    """`uses` pairs each group with the variants that its tensors run."""
    sharing = sorted((use for use in uses if use[1].shared_stores), key=lambda use: use[0])
    if len({group for group, _ in sharing}) < 2:
        return
    first, stores = sharing[0][0], sharing[0][1].shared_stores
    loads = [node.attr for node in in_order(store.value for store in stores) if node.op == "load"]
    rule = settings[first].rule
    feeding = {
        slot: name
        for name, field in rule._fields.items()
        for slot in range(slot_of(field), slot_of(field) + len(field.parts))
        if (INPUTS, slot) in loads
    }
    for group, variant in sharing[1:]:
        names = [
            x for i, x in feeding.items() if not settings[first].agrees_with(settings[group], i)
        ]
        if names or variant.shared_stores != stores:
            raise ValueError(
                f"{rule.__name__} keeps one state for all tensors, so groups {first} and {group} "
                f"must agree on {', '.join(names) or 'the fields that shape it'}"
            )


def has_one_copy(names: Iterable[str], entries: Collection[Any]) -> bool:
    """A second copy would go stale, and a later plan might take it for the state."""
    return all(
        len({id(x[name]) for x in entries if isinstance(x, dict) and name in x}) == 1
        for name in names
    )
