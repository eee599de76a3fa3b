"""Random programs give the same results on a namesake and on its twin in torch.optim.

They keep clear of the differences that docs/options.md lists.
"""

import copy
import pickle
import random

import pytest
import torch
from checkpoints.runs import params_of, through_file
from oracle import RULES
from torch.testing import assert_close

import fusestep

NAMESAKES = [name for name in RULES if hasattr(torch.optim, name)]
FIELDS = {
    "SGD": {"momentum": 0.8, "dampening": 0.25},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adam": {"amsgrad": True},
    "Adagrad": {"initial_accumulator_value": 0.5, "lr_decay": 0.1},
}


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Player:
    """Two players with one seed make the same moves."""

    def __init__(self, library, name, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.name, self.files = name, []
        self.rule = getattr(library, name)
        self.optimizer = self.built([{"params": [self.new_param() for _ in range(3)]}])

    def built(self, groups):
        return self.rule(groups, lr=0.05, **FIELDS.get(self.name, {}))

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def new_param(self):
        return self.noise(self.random.randint(1, 5), 3).requires_grad_()

    def any_param(self):
        return self.random.choice(params_of(self.optimizer))

    def step(self):
        for param in params_of(self.optimizer):
            grad = self.noise(*param.shape)
            grad = grad.to_sparse(1) if self.name == "SparseAdam" else grad
            param.grad = grad if param.requires_grad and self.random.random() < 0.7 else None
        if self.rule is torch.optim.Adagrad and torch.__version__ < "2.13":
            self.start_missing_state()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def start_missing_state(self):
        """An older Adagrad starts state only in its constructor, and fails where there is none."""
        for param in params_of(self.optimizer):
            if param.grad is not None and not self.optimizer.state.get(param):
                self.optimizer.state[param] = self.built([param]).state[param]

    def save(self):
        self.files.append(through_file(self.optimizer.state_dict()))

    def load(self):
        if self.files:
            self.optimizer.load_state_dict(copy.deepcopy(self.random.choice(self.files)))

    def stash(self):
        stash = self.optimizer.state_dict()
        self.optimizer.load_state_dict(through_file(stash))
        self.load()
        self.step()
        self.optimizer.load_state_dict(stash)

    def restart(self):
        saved = through_file(self.optimizer.state_dict())
        self.optimizer = self.built([{"params": x["params"]} for x in self.optimizer.param_groups])
        self.optimizer.load_state_dict(saved)

    def pickle(self):
        self.optimizer = pickle.loads(pickle.dumps(self.optimizer))

    def freeze(self):
        param = self.any_param()
        param.requires_grad_(not param.requires_grad)

    def resize(self):
        """Its state grows with it, as in densification. One that has none is left to start."""
        param = self.any_param()
        entry = self.optimizer.state.get(param, {})
        for key, value in entry.items():
            if isinstance(value, torch.Tensor) and key != "col_var" and value.dim() == 2:
                entry[key] = torch.cat([value, value[:1]])
        param.data = torch.cat([param.data, self.noise(1, 3)])
        self.files.clear()

    def add_group(self):
        self.optimizer.add_param_group({"params": [self.new_param()], "lr": 0.02})
        self.files.clear()

    def edit_group(self):
        group = self.random.choice(self.optimizer.param_groups)
        values = {"lr": self.random.uniform(0, 0.1), "maximize": not group["maximize"]}
        values |= {"weight_decay": self.random.choice([0, 0.1]), "betas": (0.5, 0.9), "note": 1}
        key = self.random.choice(list(values))
        group[key] = values[key]

    def move_state(self):
        """To other memory in another layout, and to a new parameter."""
        params, state = (
            self.random.choice(self.optimizer.param_groups)["params"],
            self.optimizer.state,
        )
        index = self.random.randrange(len(params))
        old = params[index]
        params[index] = old.detach().clone().requires_grad_(old.requires_grad)
        if old in state:
            state[params[index]] = {
                key: x.t().contiguous().t().clone() if isinstance(x, torch.Tensor) else x
                for key, x in state.pop(old).items()
            }

    def forget_state(self):
        self.optimizer.state.pop(self.any_param(), None)

    def play(self):
        moves = [self.save, self.load, self.stash, self.restart, self.pickle, self.freeze]
        moves += [self.resize, self.add_group, self.edit_group, self.move_state, self.forget_state]
        move = self.random.choice([*moves, self.save, self.load, *[self.step] * 6])
        move()
        return move.__name__


def compare(name, seed):
    ours, theirs = (Player(library, name, seed) for library in (fusestep, torch.optim))
    history = []
    for _ in range(40):
        history.append(ours.play())
        theirs.play()
        results = [params_of(player.optimizer) for player in (ours, theirs)]
        assert_close(*results, rtol=1e-9, atol=1e-9, msg=lambda text: f"{text}\nafter {history}")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NAMESAKES)
@pytest.mark.sampled(2)
def test_a_random_program(name, seed):
    compare(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMESAKES)
def test_many_random_programs(name):
    for seed in range(3, 60):
        compare(name, seed)
