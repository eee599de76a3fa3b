"""State that holds weights: it starts as a copy of the parameter, and keeps its precision."""

from typing import Annotated

import pytest
import torch
from oracle import follow, parameter
from torch import Tensor

import fusestep
from fusestep import State

Weights = Annotated[Tensor, State(weights=True)]


class Anchored(fusestep.Optimizer):
    lr: float = 0.1

    def update(self, p, g, first: Weights, slow: Weights, unused: Weights):
        p -= self.lr * (g + p - first)
        p.lerp_(slow.lerp_(p, 0.25), 0.5)


def test_it_starts_as_the_weights_before_their_first_step(device):
    early, late = parameter(3, 5, device=device), parameter(7, device=device)
    optimizer = Anchored([early], decoupled_decay=0.5)
    starts = [x.detach().clone() for x in (early, late)]
    follow(optimizer, steps=2)
    optimizer.add_param_group({"params": [late]})
    late.grad = torch.ones_like(late)
    optimizer.step()
    assert all(map(torch.equal, [optimizer.state[x]["first"] for x in (early, late)], starts))
    assert set(optimizer.state[late]) == {"first", "slow", "step"}


def test_one_that_is_added_midway_starts_as_the_weights_of_that_time():
    param = parameter(3, 5)
    optimizer = Anchored([param])
    follow(optimizer, steps=2)
    del optimizer.state[param]["first"]
    start = param.detach().clone()
    optimizer.step()
    assert torch.equal(optimizer.state[param]["first"], start)


def test_a_skipped_first_step_is_not_the_first(device):
    param = parameter(9, device=device)
    optimizer = Anchored([param], skip_nonfinite=True)
    follow(optimizer, steps=1, gradient=lambda x: torch.full_like(x, torch.inf))
    follow(optimizer, steps=2)


@pytest.mark.parametrize(
    ("dtype", "options", "stored"),
    [
        (torch.float32, {"state_dtype": torch.int8}, torch.float32),
        (torch.float64, {"state_dtype": torch.bfloat16}, torch.float64),
        (torch.float16, {"state_dtype": torch.bfloat16}, torch.float32),
        (torch.bfloat16, {"state_dtype": torch.int8}, torch.bfloat16),
        (torch.bfloat16, {"state_dtype": torch.float32}, torch.float32),
        (torch.bfloat16, {"state_dtype": torch.int8, "master_bits": 24}, torch.float32),
    ],
)
def test_it_is_as_precise_as_the_weights(dtype, options, stored, fast_device):
    param = parameter(64, 64, dtype=dtype, device=fast_device)
    optimizer, start = Anchored([param], **options), param.detach().to(stored, copy=True)
    follow(optimizer, tolerance=0.02)
    assert optimizer.state[param]["first"].dtype == stored
    assert torch.equal(optimizer.state[param]["first"], start)


def test_it_has_the_master_bits(device):
    param = parameter(40, dtype=torch.bfloat16, device=device)
    optimizer, exact = Anchored([param], master_bits=32), torch.randn(40, device=device)
    optimizer.load_master_weights([exact])
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert torch.equal(optimizer.state[param]["first"], exact)


def test_a_sparse_gradient_steps_every_row(device):
    def gradient(param):
        return (torch.randn_like(param) * (torch.rand_like(param[:, :1]) < 0.4)).to_sparse(1)

    follow(Anchored([parameter(6, 4, device=device)]), gradient=gradient)


@pytest.mark.parametrize("options", [{"lazy": True}, {"sum_duplicates": False}])
def test_rows_cannot_be_left_out_or_repeated(options):
    with pytest.raises(ValueError, match="holds weights"):
        Anchored([parameter(6, 4)], **options)


@pytest.mark.parametrize("marker", [{"start": 1}, {"per": "row"}, {"window": 2}])
def test_the_marker_takes_no_other_start_or_shape(marker):
    with pytest.raises(ValueError, match="copy of p"):
        State(weights=True, **marker)
