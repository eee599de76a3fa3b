"""SOAP and GaLore, and rules like them that users write."""

import copy
import io
import json
import math
from pathlib import Path
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import follow, parameter, snapshot
from torch import Tensor, nn
from torch.testing import assert_close

import fusestep
from fusestep import SOAP, GaLoreAdamW, State
from fusestep.backends import stacks
from fusestep.bench.memory import peak_extra_bytes

RULES = [(SOAP, {"precondition_frequency": 2}), (GaLoreAdamW, {"rank": 2, "update_proj_gap": 2})]
each_rule = pytest.mark.parametrize(("rule", "options"), RULES)


@pytest.mark.parametrize("name", ["default", "one_sided"])
@pytest.mark.slow_interpreted
def test_soap_follows_its_authors_code(name, device):
    golden = json.loads((Path(__file__).parents[1] / f"golden/soap/{name}.json").read_text())

    def tensors(values):
        pairs = zip(values, golden["shapes"], strict=True)
        return [torch.tensor(x, device=device).view(shape) for x, shape in pairs]

    params, start = tensors(golden["start"]), tensors(golden["start"])
    optimizer = SOAP(params, **golden["options"])
    for step in golden["steps"]:
        for param, grad in zip(params, tensors(step["grads"]), strict=True):
            param.grad = grad
        optimizer.step()
        for ours, theirs, first in zip(params, tensors(step["params"]), start, strict=True):
            digits = 1e-6  # of the file
            assert (ours - theirs).norm() <= 1e-3 * (theirs - first).norm() + digits


@pytest.mark.parametrize(
    "options",
    [
        {"shampoo_beta": 0.5, "normalize_grads": True, "correct_bias": False},
        {"max_precond_dim": 3, "max_grad_norm": 1.0, "shampoo_beta": None},
        {"max_precond_dim": 1, "precondition_1d": True},
    ],
)
def test_soap_with_its_switches(options):
    shapes = [(4, 4), (6, 3, 2), (3, 3), (7,), (), (1, 1)]
    params = [parameter(*shape, dtype=torch.float64) for shape in shapes]
    follow(SOAP(params, precondition_frequency=2, **options), steps=5, tolerance=1e-8)


def galore_loop(weight, grads, side, rank, gap, scale, lr, decay):
    m = v = 0
    for t, g in enumerate(grads, 1):
        if (t - 1) % gap == 0:
            u, _, vh = torch.linalg.svd(g, full_matrices=False)
            left = u[:, :rank] if side != "right" else torch.eye(len(g), dtype=g.dtype)
            right = vh[:rank].T if side != "left" else torch.eye(g.shape[1], dtype=g.dtype)
        low = left.T @ g @ right
        m, v = 0.9 * m + 0.1 * low, 0.999 * v + 0.001 * low**2
        size = lr * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * scale
        weight = (weight - size * left @ (m / (v.sqrt() + 1e-6)) @ right.T) * (1 - lr * decay)
    return weight


@pytest.mark.parametrize(
    ("shape", "proj_type", "side"),
    [
        ((7, 4), "std", "right"),
        ((4, 4), "std", "right"),
        ((4, 7), "std", "left"),
        ((2, 7), "std", "left"),
        ((7, 4), "reverse_std", "left"),
        ((4, 7), "right", "right"),
        ((5, 6), "full", "full"),
    ],
)
def test_galore_follows_a_plain_loop(shape, proj_type, side):
    start, *grads = torch.randn(8, *shape, dtype=torch.float64)
    group = {"rank": 3, "update_proj_gap": 3, "scale": 0.25, "proj_type": proj_type}
    optimizer = GaLoreAdamW([{"params": [param := start.clone()], **group}], 0.1, weight_decay=0.1)
    for param.grad in grads:
        optimizer.step()
    assert_close(param, galore_loop(start, grads, side, 3, 3, 0.25, 0.1, 0.1))
    assert optimizer.state[param]["exp_avg"].numel() <= 3 * max(shape)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = (
        nn.Conv1d(2, 3, 2),
        nn.Flatten(),
        nn.Linear(6, 5),
        nn.Tanh(),
        nn.Linear(5, 5),
        nn.Linear(5, 5),
    )
    return nn.Sequential(*layers).to(dtype)


def loss_of(model, step):
    batch = torch.randn(16, 2, 3, generator=torch.Generator().manual_seed(step))
    return (model(batch.to(model[0].bias.dtype)) - 1).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


@each_rule
@pytest.mark.parametrize(
    "storage", [{}, {"master_bits": 24, "state_dtype": torch.int8, "ema_decay": 0.9}]
)
def test_bfloat16_weights_learn_and_resume_exactly(rule, options, storage):
    model = network(torch.bfloat16)
    optimizer, before = rule(model.parameters(), lr=0.03, **options, **storage), loss_of(model, 99)
    train(model, optimizer, range(4))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = rule(twin.parameters(), **storage)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for run in ((model, optimizer), (twin, resumed)):
        train(*run, range(4, 30))
    assert snapshot(resumed) == snapshot(optimizer)
    assert resumed.state[twin[2].weight]["left"].dtype == torch.float32
    assert loss_of(model, 99) < before / 4


@each_rule
def test_inside_backward_and_combined_and_with_skipped_steps(rule, options):
    def build(model, **more):
        first, *others = model.parameters()
        return fusestep.Combined(fusestep.AdamW([first], **more), rule(others, **options, **more))

    model, twin = network(), network()
    optimizer, reference = build(model), build(twin, skip_nonfinite=True)
    for step in range(6):
        with optimizer.step_in_backward():
            loss_of(model, step).backward()
        (loss_of(twin, step) * math.nan).backward()
        reference.step()
        train(twin, reference, [step])
    assert snapshot(optimizer) == snapshot(reference)


@each_rule
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e20, 1e37])
def test_odd_gradients_stay_finite(rule, options, size):
    params = [parameter(*shape) for shape in [(8, 5), (8, 5), (4,)]]
    optimizer = rule(params, **options)
    for step in range(6):
        grads = torch.ones(8, 1) * torch.randn(5), torch.randn(8, 5), torch.randn(4)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad * (size if step < 4 else 1)
        optimizer.step()
    assert all(x.isfinite().all() for x in params)


@each_rule
def test_scratch_does_not_grow_with_the_layers(rule, options):
    def extra_bytes(layers):
        optimizer = rule([parameter(64, 64) for _ in range(layers)], **options)
        with mock.patch.object(stacks, "budget_on", return_value=1 << 19):
            for param in optimizer.param_groups[0]["params"]:
                param.grad = torch.randn_like(param)
            for _ in range(4):
                optimizer.step()
            return peak_extra_bytes(optimizer.step, torch.device("cpu"))

    assert extra_bytes(96) < extra_bytes(32) + (1 << 18)


@fusestep.matrix_function
def refitted(q, a, b, rate):
    """One step of Li's criterion for a triangular factor."""
    first, second = a @ a.mT, b @ b.mT
    return (
        q - rate / (first + second).norm(dim=(-2, -1), keepdim=True) * (first - second).triu() @ q
    )


@fusestep.matrix_function
def whitened(v, left, right):
    solve = torch.linalg.solve_triangular
    return solve(left.mT, solve(right, v, upper=True, left=False), upper=False)


class Kron(fusestep.Optimizer):
    """PSGD with a Kronecker preconditioner."""

    lr: float = 0.1
    precond_lr: float = 0.2

    def update(
        self,
        p,
        g,
        step,
        left: Annotated[Tensor, State(shape=("rows", "rows"), start="identity")],
        right: Annotated[Tensor, State(shape=("columns", "columns"), start="identity")],
        probe,
    ):
        if step < 3 or step % 2:
            a, b = left @ g @ right.T, whitened(probe.copy_(torch.randn_like(g)), left, right)
            new = refitted(left, a, b, self.precond_lr), refitted(right, a.T, b.T, self.precond_lr)
            left.copy_(new[0]), right.copy_(new[1])
        p -= self.lr * left.T @ left @ g @ right.T @ right


def test_psgd_as_a_user_writes_it():
    param = torch.zeros(5, 3, dtype=torch.float64)
    optimizer, weight = Kron([param]), param.numpy().copy()
    left, right = np.eye(5), np.eye(3)
    for step in range(1, 8):
        param.grad = torch.randn_like(param)
        optimizer.step()
        g, v = param.grad.numpy(), optimizer.state[param]["probe"].numpy()
        if step < 3 or step % 2:
            a, b = left @ g @ right.T, np.linalg.inv(left).T @ v @ np.linalg.inv(right)
            for q, x, y in ((left, a @ a.T, b @ b.T), (right, a.T @ a, b.T @ b)):
                q -= 0.2 / np.linalg.norm(x + y) * np.triu(x - y) @ q
        weight -= 0.1 * left.T @ left @ g @ right.T @ right
    assert_close(param.numpy(), weight)


class Apollo(fusestep.Optimizer):
    lr: float = 0.1
    rank: int = 2

    def update(
        self,
        p,
        g,
        step,
        projection: Annotated[Tensor, State(shape=("rank", "rows"))],
        m: Annotated[Tensor, State(shape=("rank", "columns"))],
        v: Annotated[Tensor, State(shape=("rank", "columns"))],
    ):
        if step % 3 == 1:
            projection.copy_(torch.randn_like(projection) / self.rank**0.5)
        low = projection @ g
        m.lerp_(low, 0.1)
        v.lerp_(low * low, 0.01)
        adapted = m / (v.sqrt() + 1e-8)
        p -= self.lr * g * adapted.norm(dim=0, keepdim=True) / low.norm(dim=0, keepdim=True)


def test_apollo_as_a_user_writes_it():
    param = torch.zeros(6, 4, dtype=torch.float64)
    optimizer, weight, m, v, projections = Apollo([param]), param.clone(), 0, 0, set()
    for _ in range(7):
        param.grad = g = torch.randn_like(param)
        optimizer.step()
        low = optimizer.state[param]["projection"] @ g
        m, v = 0.9 * m + 0.1 * low, 0.99 * v + 0.01 * low**2
        weight -= 0.1 * g @ torch.diag((m / (v.sqrt() + 1e-8)).norm(dim=0) / low.norm(dim=0))
        projections.add(optimizer.state[param]["projection"].sum().item())
    assert_close(param, weight)
    assert len(projections) == 3


def test_an_error_names_the_parameters_whose_state_alone_has_changed():
    params = [torch.zeros(4, 4), torch.zeros(5, 3)]
    params[0].grad, params[1].grad = torch.eye(4), torch.full((5, 3), torch.inf)
    optimizer = fusestep.SOAP(params)
    with pytest.raises(Exception, match="NaN or inf") as caught:
        optimizer.step()
    assert [int(optimizer.state[x]["step"]) for x in params] == [1, 0]
    assert caught.value.__notes__[-1].endswith("1 of 2 parameters: parameter 0")


@pytest.mark.parametrize("rule", [fusestep.SOAP, fusestep.GaLoreAdamW])
def test_empty_tensors_beside_others(rule):
    params = [torch.zeros(shape) for shape in ((0, 3), (3, 0), (0,), (4, 3))]
    optimizer = rule(params, **({"rank": 2} if rule is fusestep.GaLoreAdamW else {}))
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    assert params[-1].isfinite().all()
    assert params[-1].all()
