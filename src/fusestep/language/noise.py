"""Random numbers that are a hash of seed, parameter, count, draw and element, and so repeat."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusestep.language.graph import F64, I32, I64, Extent, Fact, Node, Sides, fact
from fusestep.language.positions import INDEX
from fusestep.language.symbolic import Symbolic, dtype_at
from fusestep.language.trace import current_trace

_GOLDEN = 0x9E3779B1


def mix(x: Node) -> Node:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def low_bits(count: Node) -> Node:
    return count.cast(I64).cast(I32)


def key_of(seed: Sequence[Node], step: Node) -> Node:
    """One for each parameter and step."""
    key = low_bits(fact(Fact.ORDINAL)) * _GOLDEN + 0x7F4A7C15
    for word in seed:
        key = mix(key ^ low_bits(word))
    return mix(key + low_bits(step))


def uniform(like: Symbolic) -> Node:
    return (_bits(like) >> 8).cast(dtype_at(like.extent)) * 2.0**-24


def normal(like: Symbolic) -> Node:
    """By the transform of Box and Muller. With 31 bits, the tails reach 6.7."""
    chance = ((_bits(like) >> 1).cast(dtype_at(like.extent)) + 0.5) * 2.0**-31
    return (chance.apply("log") * -2).sqrt() * (uniform(like) * math.tau).apply("cos")


def _bits(like: Symbolic) -> Node:
    trace = current_trace()
    if trace.step is None:
        raise TypeError("only update() can draw random numbers")
    if Extent.TENSOR < like.extent < Extent.ELEMENT:
        raise TypeError("random numbers come one for each element, or one for the tensor")
    trace.draws += 1
    key = key_of(trace.seed, trace.step)
    first = mix(key + trace.draws * _GOLDEN)
    second = mix(mix(key - trace.draws * _GOLDEN) + low_bits(fact(Fact.RANK)))
    place = _place(like.sides) + first if like.extent == Extent.ELEMENT else first
    return mix(mix(place) ^ second)


def _place(sides: Sides) -> Node:
    """Each element's in the whole tensor, however that is sharded."""
    place = INDEX + low_bits(fact(Fact.START, sides))
    trace = current_trace()
    if not (trace.ask("has_gaps") or (sides and trace.stacked)):
        return place
    runs = (INDEX.cast(F64) + 0.5) / fact(Fact.RUN, sides)
    return place + runs.cast(I32) * low_bits(fact(Fact.GAP, sides))
