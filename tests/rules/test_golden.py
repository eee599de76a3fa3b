"""Trajectories recorded from the upstream frameworks."""

import json
from pathlib import Path

import pytest
import torch

import fusestep

FILES = sorted(set((Path(__file__).parents[1] / "golden").glob("*.json")))
LONG = ("yellowfin_authors_sparsity_decay", "yellowfin_nesterov", "yellowfin_no_debias_zero_grad")
CASES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow_interpreted] * (path.stem in LONG))
    for path in FILES
    if path.stem != "djl_trackers"
]


def relative_error(ours, golden):
    golden = torch.tensor(golden, dtype=torch.float64)
    return ((ours.cpu().reshape(golden.shape) - golden).abs().max() / golden.abs().max()).item()


@pytest.mark.parametrize("path", CASES)
@pytest.mark.slow_interpreted
def test_golden_trajectory(path, device):
    golden = json.loads(path.read_text())
    start = torch.tensor(golden["param"], device=device)
    sizes = golden.get("sizes", [len(start)])
    params = [part.clone().requires_grad_() for part in start.split(sizes)]
    optimizer = fusestep.create(golden["optimizer"], params, **golden["options"])
    for number, step in enumerate(golden["steps"], 1):
        optimizer.param_groups[0].update(step.get("set", {}))
        grad = torch.tensor(step["grad"], device=device)
        if "rows" in step:
            rows = torch.tensor([step["rows"]], dtype=torch.long, device=device)
            values = grad.reshape(-1, start.shape[1])
            params[0].grad = torch.sparse_coo_tensor(
                rows, values, start.shape, check_invariants=True
            )
        else:
            for param, part in zip(params, grad.split(sizes), strict=True):
                param.grad = part
        optimizer.step()
        assert relative_error(torch.cat(params).detach(), step["param"]) <= 1e-5, f"step {number}"
    for key, expected in golden["state"].items():
        assert relative_error(optimizer.state[params[0]][key], expected) <= 1e-4, key
