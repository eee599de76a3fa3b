"""Random programs that touch gradients and weights, beside torch.optim and an average by hand."""

import copy
import random

import pytest
import torch
from ranks import run_on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from twins import line, whole

import fusestep

DECAY = 0.7


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(7, 4, sparse=True)
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))

    def forward(self, ids):
        return self.layers(self.table(ids)).sin().mean()


class ByHand(torch.optim.SGD):
    """Plain SGD, with the average of the weights as they stood before each next step."""

    def __init__(self, params):
        super().__init__(params, lr=0.3)
        self.params, self.owes = self.param_groups[0]["params"], False
        self.others = None

    @torch.no_grad()
    def fold(self):
        self.others = self.others or [x.clone() for x in self.params]
        for mean, param in zip(self.others, self.params, strict=True):
            mean.lerp_(param, (1 - DECAY) * self.owes)
        self.owes = False

    def step(self):
        self.fold()
        super().step()
        self.owes = True

    @torch.no_grad()
    def eval(self):
        self.fold()
        for param, other in zip(self.params, self.others, strict=True):
            param.data, other.data = other.data, param.data

    train = eval


def with_gradients(model):
    return [x for x in model.parameters() if x.grad is not None]


def backward(model, optimizer, chance):
    model(torch.tensor([chance.choices(range(7), k=3) for _ in range(2)])).backward()


def step(model, optimizer, chance):
    backward(model, optimizer, chance)
    optimizer.step()
    chance.choice([model, optimizer]).zero_grad(set_to_none=chance.random() < 0.7)


def step_inside(model, optimizer, chance):
    if isinstance(optimizer, ByHand):
        backward(model, optimizer, chance)
        optimizer.step()
        return optimizer.zero_grad()
    with optimizer.step_in_backward(local=True):
        return backward(model, optimizer, chance)


def drop(model, optimizer, chance):
    (model(torch.tensor([[1, 2]])) * torch.nan).backward()
    model.zero_grad(set_to_none=chance.random() < 0.5)


def read(model, optimizer, chance):
    grads = (x.grad.coalesce() if x.grad.is_sparse else x.grad for x in with_gradients(model))
    return sum(whole(grad.norm()) for grad in grads) + torch.zeros((), dtype=torch.float64)


def scale(model, optimizer, chance):
    factor, is_in_place = chance.random(), chance.random() < 0.5
    for param in with_gradients(model):
        param.grad = param.grad.mul_(factor) if is_in_place else param.grad * factor


def clip(model, optimizer, chance):
    if params := with_gradients(model.layers):
        nn.utils.clip_grad_norm_(params, 0.05)


@torch.no_grad()
def edit(model, optimizer, chance):
    chance.choice(list(model.parameters())).clamp_(-0.4, 0.4)


def load(model, optimizer, chance):
    model.load_state_dict({key: x * 0.9 for key, x in model.state_dict().items()})


def freeze(model, optimizer, chance):
    model.zero_grad()
    layer = chance.choice([model.table, model.layers[0]])
    layer.requires_grad_(not layer.weight.requires_grad)


@torch.no_grad()
def evaluate(model, optimizer, chance):
    optimizer.eval()
    loss = model(torch.tensor([[0, 3, 6]]))
    optimizer.train()
    return loss


def resume(model, optimizer, chance):
    if not isinstance(optimizer, ByHand):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def play(seed, wrapper):
    torch.manual_seed(seed)
    twin = Model().double()
    model, chance = copy.deepcopy(twin), random.Random(seed)
    if wrapper == "sharded":
        fusestep.shard_table(model.table, line())
        for layer in (model.layers[0], model.layers[2]):
            fully_shard(layer, mesh=line())
    optimizer = fusestep.SGD(model.parameters(), lr=0.3, ema_decay=DECAY, lazy=False)
    optimizer.fuse_lookups(model)
    runs, was_evaluated = ((model, optimizer), (twin, ByHand(twin.parameters()))), False
    actions = [
        step,
        step_inside,
        backward,
        drop,
        read,
        scale,
        clip,
        edit,
        load,
        freeze,
        evaluate,
        resume,
    ]
    for action in [step, *chance.choices(actions, k=25), step, evaluate]:
        if action in (edit, load) and was_evaluated:
            continue  # which the next eval() would refuse
        was_evaluated = action is evaluate or (was_evaluated and action not in (step, step_inside))
        print(
            action.__name__,
            [x.requires_grad for x in twin.parameters()],
            [type(x).__name__ for x in model.parameters()],
        )
        if wrapper and action is not evaluate:  # a frozen layer stays gathered after backward
            model.layers[0].reshard()
        own_seed = chance.random()
        results = [action(*run, random.Random(own_seed)) for run in runs]
        assert_close(*results, msg=lambda text: f"{action.__name__}: {text}")  # noqa: B023
    assert_close([whole(x) for x in model.parameters()], list(twin.parameters()))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(6)
def test_on_one_rank(seed):
    play(seed, None)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled(10)
def test_on_two_ranks(seed):
    run_on_ranks(2, play, seed=seed, wrapper="sharded")
