"""What a rule reads beside its arguments and fields is followed when it changes, or refused."""

import gc
import pickle
import sys
import textwrap
import types
import weakref

import pytest
import torch
from oracle import snapshot

import fusestep
from fusestep import RuleError
from fusestep.compiler import cache

PRELUDE = """
import argparse, collections, contextvars, dataclasses, datetime, enum, functools, itertools
import logging, math, os, random, secrets, sys, time, types, weakref
import numpy as np, torch, fusestep, helpers_of_rules as helpers
from helpers_of_rules import scaled
W = torch.zeros(3)
"""
HELPERS = """
GAIN = 1.0
def scaled(g):
    return GAIN * g
def by_class(rule):
    return rule.GAIN
"""


@pytest.fixture
def notebook(monkeypatch):
    """Runs cells in one namespace. `make()` gives an optimizer of its class `Rule`."""
    helpers, main = types.ModuleType("helpers_of_rules"), types.ModuleType("notebook")
    exec(HELPERS, vars(helpers))
    for module in (helpers, main):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setenv("RULE_GAIN", "1")
    main.run = lambda cell: exec(textwrap.dedent(cell), vars(main))
    main.make = lambda: main.Rule([torch.zeros(3)])
    main.run(PRELUDE)
    with fusestep.backend("eager"):
        yield main


def define(notebook, setup, direction):
    notebook.run(setup)
    base = "Base, " * hasattr(notebook, "Base")
    *lines, last = direction.split("; ")
    body = "".join(f"        {line}\n" for line in [*lines, f"p -= {last}"])
    notebook.run(f"class Rule({base}fusestep.Optimizer):\n    def update(self, p, g):\n{body}")


def move(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.zero_().grad = torch.ones(3)
    optimizer.step()
    return -param[0].item()


@pytest.fixture
def traces(monkeypatch):
    made, traced = [], cache._traced
    monkeypatch.setattr(cache, "_traced", lambda *x: made.append(1) or traced(*x))
    return made


CONFIG = "@dataclasses.dataclass\nclass Config:\n gain: float = 1.0\n other: int = 0\nC = Config()"
SLOTS = CONFIG.replace("dataclass\n", "dataclass(slots=True)\n")
SPACE = "C = argparse.Namespace(gain=1.0, other=0)"
DICT = "D = {'gain': 1.0, 'other': 0}"
READER = "\ndef read(c): return c.gain"
CLOSURE = """
def make_helper():
    gain = 1.0
    def set_gain(x):
        nonlocal gain
        gain = x
    return lambda g: gain * g, set_gain
f, set_gain = make_helper()
"""
PROPERTY = "class K:\n x = 0.5\n @property\n def gain(self): return 2 * self.x\nC = K()"
WRAPPER = """
class K:
    def __init__(self): self._items = {'gain': 1.0}
    def __getattr__(self, name): return self._items[name]
C = K()
"""
SCHEDULER = """
other = torch.optim.SGD([W], lr=1.0)
S = torch.optim.lr_scheduler.ExponentialLR(other, 3.0)
other.step()
"""
PARENT = "class Top:\n def f(self): return 1\nclass Base(Top):\n def f(self): return super().f()"
# What comes before the class, the rule's direction, and a change that triples that.
CHANGES = [
    ("X = 1.0", "X * g", "X = 3.0"),
    ("X = False", "3 * g if X else g", "X = True"),
    ("X = 1", "sum(X * x for x in [g])", "X += 2"),
    ("X = (1.0, 2.0)", "min(X) * g", "X = (3.0, 4.0)"),
    ("X = 1.0", "globals()['X'] * g", "X = 3.0"),
    ("X = 0.0", "math.copysign(1, X) * -g + 2 * g", "X = -0.0"),
    ("f = torch.sign", "f(3 * g)", "f = torch.abs"),
    ("M = enum.Enum('M', 'A B')\nX = M.A", "g if X is M.A else 3 * g", "X = M.B"),
    ("A, B = object(), object()\nX = A", "g if X is A else 3 * g", "X = B"),
    (CLOSURE, "f(g)", "set_gain(3.0)"),
    (CONFIG, "C.gain * g", "C.gain = 3.0"),
    (CONFIG, "C.gain * g", "C = Config(3.0)"),
    (CONFIG, "c = C; c.gain * g", "C.gain = 3.0"),
    (CONFIG, "getattr(C, 'late', 1) * g", "C.late = 3"),
    (CONFIG + "\nN = 'gain'", "getattr(C, N) * g", "C.gain = 3.0"),
    (CONFIG + "\ndef get(): return C", "get().gain * g", "C.gain = 3.0"),
    (SLOTS, "dataclasses.asdict(C)['gain'] * g", "C.gain = 3.0"),
    (SLOTS + READER, "read(C) * g", "C.gain = 3.0"),
    (SPACE + READER, "read(C) * g", "C.gain = 3.0"),
    (SPACE, "vars(C)['gain'] * g", "C.gain = 3.0"),
    (PROPERTY, "C.gain * g", "C.x = 1.5"),
    (PROPERTY, "C.gain * g", "K.x = 1.5"),
    (WRAPPER, "C.gain * g", "C._items['gain'] = 3.0"),
    (WRAPPER + READER, "read(C) * g", "C._items['gain'] = 3.0"),
    ("class K:\n X = 1", "K.X * g", "K.X = 3"),
    ("class K:\n def __init__(self): self.x = X\nX = 1", "K().x * g", "X = 3"),
    ("class K:\n def __call__(self, g): return self.x * g\nk = K()\nk.x = 1", "k(g)", "k.x = 3"),
    ("M = torch.nn.Linear(1, 1)", "g if M.training else 3 * g", "M.eval()"),
    ("M = torch.nn.Softplus(threshold=0)", "M(g).clamp(max=3)", "M.beta, M.threshold = 0.01, 9"),
    (SCHEDULER, "S.get_last_lr()[0] * g", "S.step()"),
    (DICT, "D['gain'] * g", "D['gain'] = 3.0"),
    (DICT, "D.get('late', 1) * g", "D['late'] = 3"),
    (DICT + "\ndef f(gain, other): return gain", "f(**D) * g", "D['gain'] = 3"),
    ("D = {'a': {'b': [1]}}", "key = 'a'; D[key]['b'][0] * g", "D['a']['b'][0] = 3"),
    ("D = collections.defaultdict(lambda: 1)", "D['x'] * g", "D['x'] = 3"),
    ("L, I = [1, 3], 0", "L[I] * g", "I = 1"),
    ("L = [1]", "sum(L) * g", "L.append(2)"),
    ("L = [1]", "L[-1] * g", "L.append(3)"),
    ("S = set()", "3 * g if 'x' in S else g", "S.add('x')"),
    ("A = np.ones(2)", "A[1] * g", "A[1] = 3"),
    ("A = np.ones(2)", "A.mean() * g", "A[0] = 5"),
    ("V = contextvars.ContextVar('v', default=1)", "V.get() * g", "V.set(3)"),
    ("", "float(os.environ['RULE_GAIN']) * g", "os.environ['RULE_GAIN'] = '3'"),
    ("", "float(os.getenv('RULE_GAIN')) * g", "os.environ['RULE_GAIN'] = '3'"),
    ("T = torch.zeros(1)", "len(T) * g", "T = torch.zeros(3)"),
    ("def f(g): return g", "f(g)", "def f(g): return 3 * g"),
    ("def f(g): return h(g)\ndef h(g): return g", "f(g)", "def h(g): return 3 * g"),
    ("def f(g): return g", "f(g)", "f.__code__ = (lambda g: 3 * g).__code__"),
    ("def f(g): return f.x * g\nf.x = 1", "f(g)", "f.x = 3"),
    (DICT + "\ndef f(g, d=D): return d['gain'] * g", "f(g)", "D['gain'] = 3"),
    ("@torch.no_grad()\ndef f(g): return X * g\nX = 1", "f(g)", "X = 3"),
    ("f = functools.partial(lambda x, g: x[0] * g, L := [1])", "f(g)", "L[0] = 3"),
    ("F = [lambda g: X * g]\nX = 1", "sum(f(g) for f in F)", "X = 3"),
    ("", "helpers.GAIN * g", "helpers.GAIN = 3.0"),
    ("", "helpers.scaled(g)", "helpers.GAIN = 3.0"),
    ("", "helpers.scaled(g)", "helpers.scaled = lambda g: 3 * g"),
    ("", "scaled(g)", "helpers.GAIN = 3.0"),
    ("", "from helpers_of_rules import GAIN; GAIN * g", "helpers.GAIN = 3.0"),
    ("", "import helpers_of_rules as h; h.scaled(g)", "helpers.GAIN = 3.0"),
    ("class Base:\n GAIN = 1", "helpers.by_class(self) * g", "Rule.GAIN = 3"),
    ("class Base:\n L = [1]", "self.L[0] * g", "Rule.L[0] = 3"),
    ("class Base:\n D = {'x': 1}", "type(self).D.get('x') * g", "Rule.D['x'] = 3"),
    (SPACE + "\nclass Base:\n config = C", "self.config.gain * g", "C.gain = 3"),
    ("", "getattr(self, 'LATE', 1) * g", "Rule.LATE = 3"),
    ("class Base:\n def _a(_): return X\nX, N = 1, 'a'", "getattr(self, '_' + N)() * g", "X = 3"),
    ("class Base:\n @property\n def x(self): return X\nX = 1", "self.x * g", "X = 3"),
    ("class Base:\n f = classmethod(bool)", "self.f() * g", "Base.f = classmethod(lambda _: 3)"),
    (PARENT, "self.f() * g", "Top.f = lambda self: 3"),
]  # fmt: skip


@pytest.mark.parametrize(("setup", "direction", "change"), CHANGES)
def test_a_change_reaches_old_and_new_optimizers(setup, direction, change, notebook, traces):
    define(notebook, setup, direction)
    old = notebook.make()
    assert move(old) == 1
    notebook.run(change)
    assert (move(old), move(notebook.make())) == (3, 3)
    traces.clear()
    assert move(old) == 3
    assert not traces


@pytest.mark.parametrize(
    ("setup", "direction", "change"),
    [
        ("X = 1.0", "X * g", "X = float('1'); Y = 2"),
        (CONFIG, "C.gain * g", "C = Config(other=1)"),
        (SPACE + READER, "read(C) * g", "C.other += 1"),
        (DICT, "D['gain'] * g", "D['other'] += 1"),
        (DICT + "\nclass Base:\n D = D", "self.D['gain'] * g", "D['other'] += 1"),
        ("L = []", "L.append(g); g", "L.clear()"),
        ("class Base:\n L = []", "self.L.append(1); g", "Base.L.clear()"),
        ("N = 0", "global N; N += 1; g", "N = 0"),
        ("D = {'n': 0}", "D['n'] += 1; g", "D['n'] = 0"),
        ("log = logging.getLogger('x')", "log.debug('a'); print(file=sys.stderr); g", ""),
        ("f = fusestep.matrix_function(lambda x: X * x)", "f(g) if p.ndim > 1 else g", "X = 2"),
    ],
)  # fmt: skip
def test_other_changes_compile_nothing(setup, direction, change, notebook, traces):
    define(notebook, setup, direction)
    assert move(optimizer := notebook.make()) == 1
    traces.clear()
    notebook.run(change)
    assert move(optimizer) == 1
    assert not traces


def test_a_helper_may_come_after_the_class_or_after_an_error(notebook):
    define(notebook, CONFIG, "f(C) * g")
    optimizer = notebook.make()
    notebook.run("def f(c): return c.late")
    with pytest.raises(RuleError, match="late"):
        move(optimizer)
    for value in (2, 3):
        notebook.run(f"Config.late = {value}")
        assert move(optimizer) == value


def test_a_rule_may_fill_a_cache_of_its_own(notebook, traces):
    define(notebook, "D = {}", "D.setdefault(p.dtype, 2) * g")
    optimizer = notebook.make()
    assert [move(optimizer) for _ in range(2)] == [2, 2]
    count = len(traces)
    assert move(optimizer) == 2
    assert len(traces) == count


def test_the_search_runs_none_of_the_users_code(notebook):
    lazy = "class K:\n @functools.cached_property\n def x(self): return X\nC, X = K(), 1"
    define(notebook, lazy + "\nD = collections.defaultdict(list)", "D['a'] if not X else C.x * g")
    notebook.run("X = 2")
    assert move(notebook.make()) == 2
    assert not notebook.D


def test_eval_mode_and_the_view_follow_too(notebook):
    notebook.run("""
        class Rule(fusestep.Optimizer):
            matrix_view = "flatten"
            def update(self, p, g, m): p -= g.sum(dim=-1, keepdim=True) + m.mul_(0)
            def to_eval(self, p): p += X
            def to_train(self, p): p -= X
    """)
    optimizer = notebook.make()
    assert move(optimizer) == 1
    notebook.Rule.matrix_view = "stack"
    assert move(optimizer) == 3
    for notebook.X in (1, 2):
        optimizer.eval()
        assert optimizer.param_groups[0]["params"][0][0] == notebook.X - 3
        optimizer.train()


def test_a_global_that_changes_at_each_step_leaves_no_programs_behind(notebook):
    define(notebook, "", "X * g")
    optimizer, programs = notebook.make(), weakref.WeakSet()
    with fusestep.backend("cpu"):
        for notebook.X in range(2, 8):
            assert move(optimizer) == notebook.X
            kept = notebook.Rule._reads.compiled.values()
            programs |= {x.compiled.program for known in kept for x in known}
    gc.collect()
    assert len(programs) <= 2


def test_a_class_that_is_pickled_by_value_takes_no_namespace_along(notebook):
    define(notebook, "X = 1", "X * g")
    optimizer = notebook.make()
    move(optimizer)
    notebook.Rule._reads = pickle.loads(pickle.dumps(notebook.Rule._reads))
    notebook.X = 2
    assert move(optimizer) == 2


@pytest.mark.parametrize("rule", fusestep.optimizers().values())
def test_a_shipped_rule_watches_only_its_class(rule):
    rule._revision()
    assert rule._reads.are_unchanged()
    assert not (rule._reads._collections)
    assert not (rule._reads.code)
    assert not (rule._reads.is_suspect)


RANDOM, CLOCK, KEEPS = "random numbers", "the clock", "that it also reads"
WHICH, TYPE, TENSOR = "which one it has", "write isinstance", "tensor from outside"
REFUSED = [
    ("", "random.random() * g", RANDOM),
    ("", "g if random.gauss(0, 1) < 9 else -g", RANDOM),
    ("from random import uniform as u\ndef f(): return u(0, 1)", "f() * g", RANDOM),
    ("", "import random as r; r.random() * g", RANDOM),
    ("", "np.random.rand() * g", RANDOM),
    ("", "np.random.default_rng().normal() * g", RANDOM),
    ("R = np.random.default_rng()\ndef f(r): return r.normal()", "f(R) * g", RANDOM),
    ("class Base:\n rng = random.Random(0)", "self.rng.random() * g", RANDOM),
    ("R = random.Random()\ndef f(): return R", "f().random() * g", RANDOM),
    ("", "secrets.randbelow(3) * g", RANDOM),
    ("", "os.urandom(1)[0] * g", RANDOM),
    ("", "torch.empty(()).uniform_().item() * g", TENSOR),
    ("", "time.time() * g", CLOCK),
    ("from time import perf_counter", "perf_counter() * g", CLOCK),
    ("", "datetime.datetime.now().second * g", CLOCK),
    ("class K:\n @property\n def x(self): return time.monotonic()\nC = K()", "C.x * g", CLOCK),
    ("", "len(open(os.devnull).read()) * g", "open a file"),
    ("I = itertools.count(1)", "next(I) * g", "iterator"),
    ("N = 0", "global N; N += 1; g if N < 100 else -g", KEEPS),
    ("class Base:\n n = 0", "type(self).n += 1; g / self.n", KEEPS),
    ("L = [1, 2, 3, 4]", "L.pop() * g", KEEPS),
    ("D = {}", "last = D.get(0, g); D[0] = g; g - last", KEEPS),
    ("FIRST = True", "global FIRST; x = 2 * g if FIRST else g; FIRST = False; x", KEEPS),
    ("", "W[0].item() * g", TENSOR),
    ("", "float(W.sum()) * g", TENSOR),
    ("", "g if W.any() else -g", TENSOR),
    ("def f(x): return id(x) in {id(W)}", "f(p) * g", WHICH),
    ("", "w = p; (id(w.data) in {1}) * g", WHICH),
    ("def f(*x): return id(x[1])", "f(p, g) * g", WHICH),
    ("class Base:\n def f(self, x): return x is W", "self.f(p) * g", WHICH),
    ("def f(x): return W is not x", "f(g) * g", WHICH),
    ("L = [W]", "any(p is x for x in L) * g", WHICH),
    ("L = [W]", "len([x for x in L if x is p]) * g", WHICH),
    ("M = torch.nn.Linear(1, 1)", "(p is next(M.parameters())) * g", WHICH),
    ("R = weakref.ref(W)\ndef f(x): return R() is x", "f(p) * g", WHICH),
    ("def f(x): return type(x) is torch.nn.Parameter", "f(p) * g", TYPE),
    ("", "(type(g * 2) is torch.Tensor) * g", TYPE),
    ("", "(type(self.rescale_grad) is float) * g", TYPE),
    ("def f(x): return x.__class__.__name__", "(f(p) == 'Parameter') * g", TYPE),
]


@pytest.mark.parametrize(("setup", "direction", "reason"), REFUSED)
def test_what_a_compiled_rule_could_not_repeat_is_refused(setup, direction, reason, notebook):
    define(notebook, setup, direction)
    optimizer, tracer = notebook.make(), sys.gettrace()
    optimizer.param_groups[0]["params"][0].grad = torch.ones(3)
    before = snapshot(optimizer)
    with pytest.raises(RuleError, match=reason):
        optimizer.step()
    assert snapshot(optimizer) == before
    assert sys.gettrace() is tracer


@pytest.mark.parametrize(
    ("setup", "direction"),
    [
        ("NOISY = False", "random.random() * g if NOISY else g"),
        ("def f(x): return type(x) is str and id(x) > 0", "f(self.rounding) * g"),
        ("NONE = object()\ndef f(x=NONE): return 0 if x is NONE else x", "f(g)"),
        ("", "g if p is not None and W.dtype is p.dtype else -g"),
        ("", "rates = iter([1, 2]); next(rates) * g"),
        ("", "W.numel() / W.shape[0] * g"),
    ],
)
def test_the_same_words_are_fine_elsewhere(setup, direction, notebook):
    define(notebook, setup, direction)
    assert move(notebook.make()) == 1
