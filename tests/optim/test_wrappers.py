"""Stand-ins that call the optimizer as DeepSpeed and torchtitan do. Slow tests run those."""

import sys
from functools import partial
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close

import fusestep

EXACT = {"rtol": 0, "atol": 0}
ZERO = """
class ZeROOptimizer:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.single_partition_of_fp32_groups = [x["params"][0] for x in optimizer.param_groups]

    def step(self):
        groups = self.optimizer.param_groups
        for group in groups:
            self.optimizer.param_groups = [group]
            self.optimizer.step()
        self.optimizer.param_groups = groups
"""


@pytest.fixture
def zero(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed.runtime", module := ModuleType("deepspeed.runtime"))
    exec(ZERO, vars(module))
    return module.ZeROOptimizer


def init_optim_state(optimizer):
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"], group["params"][0].grad = 0.0, torch.zeros(5)
    optimizer.step()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate


def build(rule):
    params = [torch.nn.Parameter(torch.full((5,), x)) for x in (1.0, 0.0)]
    return rule([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.5}])


def trained(optimizer, step):
    params = [group["params"][0] for group in optimizer.param_groups]
    for count in range(3):
        for param in params:
            param.grad = param.detach() + torch.arange(5.0) - count
        step()
    return params


AVERAGED = [fusestep.AdamWScheduleFree, partial(fusestep.AdamW, ema_decay=0.5)]


@pytest.mark.parametrize("rule", AVERAGED)
def test_a_step_in_pieces_is_the_whole_step_and_keeps_its_plans(rule, zero):
    whole, cut = build(rule), build(rule)
    assert_close(trained(cut, zero(cut).step), trained(whole, whole.step), **EXACT)
    planner = cut._engine.planner
    zero(cut).step()
    assert cut._engine.planner is planner
    with pytest.raises(RuntimeError, match="under DeepSpeed's ZeRO"):
        cut.eval()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (fusestep.Lamb, "Lamb: DeepSpeed's ZeRO has flattened and cut parameter 0"),
        (partial(fusestep.Prodigy, slice_p=2), "shape is lost"),
        (partial(fusestep.SGD, max_grad_norm=1), 'in 2 pieces.*"gradient_clipping"'),
    ],
)
def test_a_reduction_over_one_piece_is_refused(rule, message, zero):
    with pytest.raises(ValueError, match=message):
        trained(optimizer := build(rule), zero(optimizer).step)


@pytest.mark.parametrize("options", [{"state_dtype": torch.int8}, {"master_bits": 24}])
def test_storage_formats_need_no_shape(options, zero):
    whole, cut = (torch.nn.Parameter(torch.ones(5000, dtype=torch.bfloat16)) for _ in range(2))
    whole.grad = cut.grad = torch.randn_like(whole)
    fusestep.AdamW([whole], **options).step()
    zero(fusestep.AdamW([cut], **options)).step()
    assert_close(cut, whole, **EXACT)


@pytest.mark.parametrize("rule", AVERAGED)
def test_a_step_that_only_wants_state_is_not_counted(rule):
    plain, begun = build(rule), build(rule)
    init_optim_state(begun)
    assert all(begun.state.get(group["params"][0]) for group in begun.param_groups)
    assert_close(trained(begun, begun.step), trained(plain, plain.step), **EXACT)
