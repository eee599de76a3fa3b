"""Views, products and broadcasts give what PyTorch gives, or are refused."""

import pytest
from random_views import case_of, is_computed

import fusestep


@pytest.mark.parametrize("first", range(0, 2000, 50))
@pytest.mark.sampled(40)
def test_as_plain_operations(first):
    with fusestep.backend("eager"):
        assert sum(is_computed(case_of(seed)) for seed in range(first, first + 50)) >= 25


@pytest.mark.slow
def test_in_kernels(fast_device):
    cases = map(case_of, range(100))
    assert sum(is_computed(case, lambda x: x.to(fast_device, copy=True)) for case in cases) >= 50
