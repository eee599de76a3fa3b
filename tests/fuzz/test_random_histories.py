"""Random things happen to an optimizer between its steps, and every step must be the oracle's.

The oracle starts each step from what the optimizer has stored, so the only error allowed is that
of one step's arithmetic and one rounding to the storage format. The rules are smooth.
"""

import contextvars
import copy
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
import torch
from campaign import lengths, one_of, run
from guarded import LAYOUTS, Guards
from hypothesis import strategies as st
from interrupts import interrupted
from oracle import Oracle, snapshot, wide
from torch import Tensor

import fusestep
from fusestep import State
from fusestep.language.graph import Extent

EXAMPLES = {"eager": 15, "cpu": 20, "gpu": 2}
SMALL_SHAPES = [(5, 7), (), (1,), (0,), (37,), (3, 0), (2, 3, 4), (3, 32), (128, 33)]
LARGE_SHAPES = [(4099,), (64, 64), (300, 257)]
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.complex64]
OPTIONS = {
    "lr": [0.5, 0.0, 0.125, torch.tensor(0.25)],
    "state_dtype": [torch.int8, torch.bfloat16, torch.float32, None],
    "master_bits": [32, 24, None],
    "rounding": ["nearest", "stochastic"],
    "max_grad_norm": [1.0, None],
    "norm_scope": ["tensor", "global"],
    "skip_nonfinite": [True, False],
    "maximize": [True, False],
    "decoupled_decay": [0.1, 0.0],
    "grad_bounds": [(-1.0, 0.5), None],
    "param_bounds": [(None, 1.0), None],
}


class Rowwise(fusestep.Optimizer):
    lr: float = 0.5

    def update(self, p, g, m, rows: Annotated[Tensor, State(per="row", start=1)]):
        rows += g.square().sum(dim=1, keepdim=True) / 64
        p -= self.lr * m.lerp_(g, 0.5) / rows.sqrt()


class Normed(fusestep.Optimizer):
    lr: float = 0.5

    def update(
        self,
        p,
        g,
        step,
        v: Annotated[Tensor, State(start=0.5, nonnegative=True)],
        norms: Annotated[Tensor, State(window=2)],
        clock: Annotated[Tensor, State(per="all")],
    ):
        clock += 1
        v.lerp_(g * g, 0.25)
        direction = g / (v + 1).sqrt()
        norms[1], norms[0] = norms[0].clone(), direction.norm()
        p -= self.lr * direction * (1 / (1 + norms.mean()) + 1 / (step + clock))


SHIPPED = fusestep.optimizers()
RULES = [
    (SHIPPED["AdamW"], {"lr": 0.5, "eps": 1.0, "betas": (0.5, 0.75), "lazy": True}),
    (SHIPPED["SGD"], {"lr": 0.5, "momentum": 0.5, "lazy": False}),
    (Rowwise, {"lazy": True}),
    (Rowwise, {"lazy": False}),
    (Normed, {}),
]


EVENTS = [
    "change_option",
    "replace_param",
    "replace_state",
    "add_group",
    "save_and_load",
    "overflow",
    "free_storage",
    "interrupt",
    "change_thread",
]


def set_gradients(gradients):
    for param, gradient in gradients.items():
        param.grad = gradient


def kept(saved):
    """With a key of the user's, an entry loads even if it has not started: its start is rounded."""
    for entry in saved["state"].values():
        entry["kept"] = True
    return saved


class History:
    def __init__(self, draw, device, shapes):
        self.draw, self.device, self.shapes, self.guards = draw, device, shapes, Guards()
        torch.manual_seed(draw(st.integers(0, 2**16)))
        self.rule, self.options = self.pick(RULES)
        self.optimizer = self.rule([self.new_group()], **self.options)
        self.take_step = lambda: self.optimizer.step()

    def pick(self, choices):
        return one_of(self.draw, choices)

    def placed(self, values, **how):
        return self.guards.place(values.to(self.device), self.pick(LAYOUTS), **how)

    def params(self, optimizer=None):
        return [x for group in (optimizer or self.optimizer).param_groups for x in group["params"]]

    def new_group(self):
        count = self.draw(st.integers(1, 2))
        values = [
            torch.randn(self.pick(self.shapes), dtype=self.pick(DTYPES)) for _ in range(count)
        ]
        names = self.draw(st.lists(st.sampled_from(list(OPTIONS)), max_size=4))
        options = {name: copy.copy(self.pick(OPTIONS[name])) for name in names}
        return {"params": [torch.nn.Parameter(self.placed(x)) for x in values], **options}

    def add_group(self):
        self.optimizer.add_param_group(self.new_group())

    def change_option(self):
        name = self.pick(OPTIONS)
        self.pick(self.optimizer.param_groups)[name] = copy.copy(self.pick(OPTIONS[name]))

    def replace_param(self):
        param = self.pick(self.params())
        self.guards.retire(param.data)
        param.data = self.placed(torch.randn(param.shape, dtype=param.dtype))

    def replace_state(self):
        state = self.optimizer.state.get(self.pick(self.params()), {})
        for name in sorted(state.keys() - {"clock"}):
            self.guards.retire(state[name])
            state[name] = self.placed(state[name])

    def save_and_load(self):
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        if self.draw(st.booleans()):
            self.optimizer = self.rule(self.bare_groups(lambda x: x), **self.options)
        self.optimizer.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))

    def free_storage(self):
        """An offloader frees a state, which stops steps until a checkpoint replaces it."""
        param = self.pick(self.params())
        for each in self.params():
            each.grad = torch.ones_like(each)
        self.optimizer.step()  # brings every state into its format
        saved, state = copy.deepcopy(self.optimizer.state_dict()), self.optimizer.state[param]
        # A count that only rounding needed stays in the entry when nothing reads it any more.
        unread = {"clock", "step"} - (self.rule._states.keys() & {"step"})
        if not (names := sorted(x for x in state.keys() - unread if state[x].numel())):
            return
        name = self.pick(names)
        state[name] = state[name].clone()
        state[name].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="its storage has 0 bytes"):
            self.optimizer.step()
        self.optimizer.load_state_dict(saved)

    def interrupt(self):
        """Ctrl-C at some line of the next step. If that leaves it undone, it is taken again."""
        moment = self.draw(st.integers(1, 1500))

        def take_step():
            before = [x._version for x in self.params()]
            interrupted(self.optimizer.step, moment)
            if [x._version for x in self.params()] == before:
                self.optimizer.step()

        if threading.current_thread() is threading.main_thread():
            self.take_step = take_step

    def change_thread(self):
        def take_step():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(contextvars.copy_context().run, self.optimizer.step).result()

        self.take_step = take_step

    def bare_groups(self, each_param):
        """Storage formats belong to the optimizer that loads, not to the checkpoint."""
        return [
            {"params": list(map(each_param, group["params"]))}
            | {name: group[name] for name in ("state_dtype", "master_bits")}
            for group in self.optimizer.param_groups
        ]

    def guard_states(self):
        homes = {}
        for state in self.optimizer.state.values():
            for name, x in state.items():
                if x not in self.guards:
                    if id(x) not in homes:  # shared state stays one tensor
                        homes[id(x)] = x, self.guards.place(x)
                    state[name] = homes[id(x)][1]

    def gradient(self, param):
        """The gradient to give, the same as a dense tensor, and the rows that it names."""

        def eighths(shape):  # whose sums are exact in every dtype
            return (torch.randint(-16, 17, shape) / 8).to(param.dtype)

        kind = self.pick(["dense"] * 4 + ["sparse", "sparse", "missing", "no memory"])
        if kind == "no memory":
            zeros = torch._efficientzerotensor(param.shape, dtype=param.dtype, device=param.device)
            return zeros, torch.zeros_like(param), None
        if kind == "missing":
            return None, None, None
        if kind == "dense" or not param.dim() or not len(param):
            dense = self.placed(eighths(param.shape), read_only=True)
            return dense, dense, None
        ids = torch.randint(len(param), (1, self.pick([4, 0, 1, 7])), device=self.device)
        values = self.placed(eighths((ids.numel(), *param.shape[1:])), read_only=True)
        ids = self.guards.place(ids, read_only=True)
        sparse = torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)
        # Not to_dense(), which is wrong for a single row of values whose first stride is 1.
        return sparse, torch.zeros_like(param).index_add_(0, ids[0], values), ids[0]

    def stored(self):
        """Weights and states in float64, as the next step will read them."""
        groups = self.bare_groups(lambda x: x.detach().clone().requires_grad_())
        twin = self.rule(groups, **self.options)
        twin.load_state_dict(kept(self.optimizer.state_dict()))
        for group in twin.param_groups:
            if group["state_dtype"] == torch.int8:
                group["state_dtype"] = torch.float32
        twin.load_state_dict(copy.deepcopy(twin.state_dict()))
        entries = twin.state_dict()["state"].values()
        return [
            {"p": wide(weight)} | {name: wide(x) for name, x in entry.items() if name != "kept"}
            for entry, weight in zip(entries, twin.master_weights(), strict=True)
        ]

    def oracle(self):
        oracle = Oracle(self.optimizer)
        for param, stored in zip(self.params(), self.stored(), strict=True):
            oracle.params[param] = stored["p"]
            rows, width = math.prod(param.shape[:1]), math.prod(param.shape[1:])
            states = oracle.states[param] = {}
            for name in self.rule._states:
                states[name] = stored.get(name, torch.zeros_like(stored["p"]))  # or unused
                if self.is_per_element(name):
                    states[name] = states[name].reshape(rows, width * (1 + param.is_complex()))
        return oracle

    def is_per_element(self, name):
        return self.rule._states[name].extent == Extent.ELEMENT

    def may_become_codes(self, group):
        """A long vector's format follows its gradient, so the oracle cannot start from it."""
        vectors = (x for x in group["params"] if x.dim() == 1 and len(x) >= 4096)
        return group["state_dtype"] == torch.int8 and any(x.grad is not None for x in vectors)

    def step(self):
        self.guard_states()
        given, dense, rows = {}, {}, {}
        for param in self.params():
            given[param], dense[param], rows[param] = self.gradient(param)
        set_gradients(given)
        if any(map(self.may_become_codes, self.optimizer.param_groups)):
            self.optimizer.step()  # brings every state into its format
        oracle = self.oracle()
        set_gradients(dense)
        oracle.step(rows if self.options.get("lazy") else None)
        set_gradients(given)
        self.take_step()
        self.take_step = lambda: self.optimizer.step()
        self.guards.check()
        groups = [group for group in self.optimizer.param_groups for _ in group["params"]]
        for param, group, stored in zip(self.params(), groups, self.stored(), strict=True):
            expected = {"p": oracle.params[param], **oracle.states[param]}
            if param.grad is None:
                expected.pop("clock", None)  # the other tensors move it
            for name in expected.keys() & stored.keys():
                actual, wanted = stored[name].flatten(), expected[name].flatten()
                allowance = self.allowance(name, wanted, param.dtype, group)
                assert ((actual - wanted).abs() <= allowance).all(), (name, param, group)

    def allowance(self, name, expected, dtype, group):
        largest = expected.abs().max().item() if expected.numel() else 0
        is_wide = dtype == torch.float64 and group["state_dtype"] is None
        arithmetic = (1e-13 if is_wide else 1e-6) * max(largest, 4)
        if name == "p":
            spacing = torch.finfo(dtype).eps / 2 ** ((group["master_bits"] or 16) - 16)
        elif not self.is_per_element(name):
            spacing = 0
        elif group["state_dtype"] == torch.int8:
            # A block with a wide range has four levels in an octave, and fewer far below its top.
            return arithmetic + largest * 2**-9 + (2**-2 + 2**-7) * expected.abs()
        else:
            usual = torch.float32 if dtype == torch.float16 else dtype
            spacing = torch.finfo(group["state_dtype"] or usual).eps
        return arithmetic + spacing * expected.abs()

    def overflow(self):
        """A step that must be skipped as a whole."""
        groups, params = self.optimizer.param_groups, [x for x in self.params() if x.numel()]
        if not params:
            return
        self.pick(groups)["skip_nonfinite"] = True
        self.step()
        for param in self.params():
            param.grad = self.placed(torch.ones_like(param), read_only=True)
        self.optimizer.step()  # brings every state into its format
        spoiled = self.pick(params)
        spoiled.grad = self.placed(torch.full_like(spoiled, math.inf), read_only=True)
        before, skipped = snapshot(self.optimizer), self.optimizer.skipped_steps
        self.optimizer.step()
        assert snapshot(self.optimizer) == before
        assert self.optimizer.skipped_steps == skipped + 1
        self.guards.check()


def check_random_history(draw, device, counts, shapes, most_steps):
    history = History(draw, device, shapes)
    for _ in range(draw(st.integers(most_steps // 2, most_steps))):
        for event in draw(st.lists(st.sampled_from(EVENTS), max_size=2)):
            getattr(history, event)()
            counts[event] += 1
        history.step()
        counts["steps"] += 1
    counts.update({"histories": 1, "guarded buffers": len(history.guards)})


@lengths
def test_random_histories(effort, device, request):
    is_interpreted = request.node.callspec.params["device"] == "gpu" and device.type == "cpu"
    shapes, most_steps = (SMALL_SHAPES, 4) if is_interpreted else (SMALL_SHAPES + LARGE_SHAPES, 6)
    run(lambda *given: check_random_history(*given, shapes, most_steps), EXAMPLES, request, device)
