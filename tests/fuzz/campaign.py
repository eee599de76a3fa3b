"""Runs a property on seeded examples, and counts what they covered."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

lengths = pytest.mark.parametrize(
    "effort", [pytest.param(1, id="quick"), pytest.param(40, id="long", marks=pytest.mark.slow)]
)


def run(check, examples, request, device):
    """Calls `check(draw, device, counts)`, as often as `examples` says for this back end."""
    given_to_test = request.node.callspec.params
    counts = Counter()

    @seed(request.node.name)  # fixed, but another for each back end
    @settings(
        max_examples=examples[given_to_test["device"]] * given_to_test["effort"],
        database=None,
        deadline=None,
        phases=[Phase.generate],  # each example compiles, so shrinking would take hours
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def property_holds(data):
        check(data.draw, device, counts)

    property_holds()
    print(f"\n{request.node.name}:", ", ".join(f"{n:,} {what}" for what, n in counts.items()))


def one_of(draw, choices):
    choices = list(choices)  # by position, since Hypothesis would compare and print tensors
    return choices[draw(st.sampled_from(range(len(choices))))]
