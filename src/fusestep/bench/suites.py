"""Every trial and its target, in named suites."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusestep.bench import (
    arithmetic,
    contenders,
    foreign,
    goals,
    in_backward,
    models,
    muon,
    soap,
    tables,
)
from fusestep.bench.contenders import DEFAULT, FOREACH, FUSED, FUSESTEP, Contender, Work
from fusestep.bench.entrant import Candidate
from fusestep.bench.repeated_update import RepeatedUpdate
from fusestep.bench.results import OURS
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup
from fusestep.bench.trials import ColdStart, LongRun, Race, Trial
from fusestep.check.foreign_classes import Class
from fusestep.optim.optimizer import Optimizer
from fusestep.optim.registry import optimizers
from fusestep.optim.reports import dtype_name
from fusestep.rules.adam import AdamW, SparseAdam
from fusestep.rules.muon import Muon
from fusestep.rules.projected import SOAP
from fusestep.rules.rmsprop import RMSprop

HEADLINE = ("adamw", "rmsprop", "clipping", "bfloat16", "sparse", "memory", "first-step")
_INT8 = {"state_dtype": torch.int8}
_INT8_WITH_MASTER = _INT8 | {"master_bits": 24}


def _beside(work: Work, *rivals: Contender) -> dict[str, Candidate]:
    return {contender.name: Candidate(contender, work) for contender in (FUSESTEP, *rivals)}


def _adamw(setup: Setup) -> Iterator[Trial]:
    """float32 AdamW against torch.optim, on a large, a small and a many-tensor model"""
    for model, bound in (
        (setup.large, setup.by_device(1.0, 1.12)),
        (setup.gpt("small"), setup.by_device(2, None)),
        (setup.many, setup.by_device(4, 2)),
    ):
        targets = [goals.speedup(FUSED.name, at_least=bound)]
        targets += [setup.at_the_roof] if model.name == "distilgpt2" else []
        entries = _beside(Work(AdamW, model), FUSED, FOREACH, DEFAULT)
        yield Race(f"AdamW, {model.name}", entries, targets)


def _centered_rmsprop(setup: Setup) -> Work:
    return Work(RMSprop, setup.large, arguments={"centered": True})


def _rmsprop(setup: Setup) -> Iterator[Trial]:
    """centered RMSprop, which torch.optim does not fuse"""
    goal = goals.speedup(FOREACH.name, DEFAULT.name, at_least=setup.by_device(3, 2.8))
    entries = _beside(_centered_rmsprop(setup), FOREACH, DEFAULT)
    yield Race(f"centered RMSprop, {setup.large.name}", entries, [goal])


def _clipping(setup: Setup) -> Iterator[Trial]:
    """AdamW with max_grad_norm against clip_grad_norm_ and fused AdamW"""
    rival = replace(FUSED, name="torch.optim clip, then fused")
    goal = goals.speedup(rival.name, at_least=setup.by_device(1.25, 1.4))
    entries = _beside(Work(AdamW, setup.large, max_grad_norm=1.0), rival)
    yield Race(f"AdamW with clipping, {setup.large.name}", entries, [goal])


def _bfloat16(setup: Setup) -> Iterator[Trial]:
    """stochastic bfloat16 against our float32 and fused bfloat16"""
    wide = f"{OURS} float32"
    entries = _beside(Work(AdamW, setup.large, torch.bfloat16), FUSED)
    entries[wide] = Candidate(FUSESTEP, Work(AdamW, setup.large))
    targets = [
        goals.speedup(wide, at_least=setup.by_device(1.7, None)),
        goals.speedup(FUSED.name, at_least=setup.by_device(None, 1.3)),
    ]
    yield Race(f"AdamW in bfloat16, {setup.large.name}", entries, targets)


def _sparse(setup: Setup) -> Iterator[Trial]:
    """lazy Adam on an embedding table against SparseAdam, at uniform and skewed ids"""
    rival = replace(DEFAULT, name="torch.optim.SparseAdam")
    for skewed in (False, True):
        table = setup.table(setup.by_device(10**6, 10**7), skewed)
        goal = goals.speedup(rival.name, at_least=setup.by_device(4, 5))
        entries = _beside(Work(SparseAdam, table), rival)
        yield Race(f"lazy Adam, {table.name}", entries, [goal], with_roof=False)


def _memory(setup: Setup) -> Iterator[Trial]:
    """AdamW's bytes a parameter and temporaries in each storage format"""
    narrow = Work(AdamW, setup.large, torch.bfloat16)
    formats = {
        "float32": (Work(AdamW, setup.large), 16),
        "bfloat16": (narrow, 8),
        "int8, master_bits=24": (replace(narrow, storage=_INT8_WITH_MASTER), 7.2),
        "int8": (replace(narrow, storage=_INT8), 6.2),
    }
    entries = {label: Candidate(FUSESTEP, work) for label, (work, _) in formats.items()}
    targets = [x for label, (_, most) in formats.items() for x in goals.footprint(label, most)]
    yield Race(f"AdamW's storage formats, {setup.large.name}", entries, targets, with_roof=False)


def _first_step(setup: Setup) -> Iterator[Trial]:
    """each rule's first step on `small`, in a new process with cold caches"""
    goal = goals.figure("seconds", "first_step_seconds", at_most=setup.by_device(0.3, 2))
    for name, rule in setup.rules.items():
        entries = _beside(Work(rule, setup.gpt("small")))
        yield ColdStart(f"first step of {rule.__name__}", entries, [goal], rule_name=name)


def _rules(setup: Setup) -> Iterator[Trial]:
    """each rule against the roof, in float32 and bfloat16, without and with clipping"""
    for rule in setup.rules.values():
        for dtype in (torch.float32, torch.bfloat16):
            work = Work(rule, setup.largest, dtype)
            title = f"{rule.__name__}, {dtype_name(dtype)}, {work.model.name}"
            states: list[dict[str, Any]] = [{} for _ in work.model.shapes]
            yield Race(title, _beside(work), [setup.at_the_roof], states=states, keeps_states=True)
            clipped = _beside(replace(work, max_grad_norm=1.0))
            yield Race(f"{title}, with clipping", clipped, [setup.at_the_roof], states=states)


def _arithmetic(setup: Setup) -> Iterator[Trial]:
    """on a CPU, each rule's kernels in the cache, and the bandwidth that they could use"""
    for rule in () if setup.session.on_gpu else setup.rules.values():
        narrow = Work(rule, arithmetic.LONG, torch.bfloat16)
        works = {
            "float32": Work(rule, arithmetic.LONG),
            "bfloat16": narrow,
            "bfloat16, with clipping": replace(narrow, max_grad_norm=1.0),
            "bfloat16, int8 state": replace(narrow, storage=_INT8),
        }
        entries = {label: Candidate(FUSESTEP, work) for label, work in works.items()}
        yield arithmetic.InCache(f"{rule.__name__} in the cache", entries)


def _int8(setup: Setup) -> Iterator[Trial]:
    """int8 state with master_bits=24 against the roof, our float32 and FlashOptim"""
    work = Work(AdamW, setup.largest, torch.bfloat16, storage=_INT8_WITH_MASTER)
    entries, wide = _beside(work, contenders.FLASHOPTIM), f"{OURS} float32"
    targets = [goals.speedup(contenders.FLASHOPTIM.name, at_least=3)]
    if not setup.session.on_gpu:
        entries[wide] = Candidate(FUSESTEP, Work(AdamW, setup.largest))
        targets = [goals.speedup(wide, at_least=1.0)]
    yield Race(f"AdamW with int8 state, {work.model.name}", entries, targets)


def _statistics(setup: Setup) -> Iterator[Trial]:
    """AdamW with statistics against without, and against fused AdamW with norms by hand"""
    work, plain = Work(AdamW, setup.large), f"{OURS} without statistics"
    entries = _beside(replace(work, storage={"statistics": True}), contenders.WITH_NORMS)
    entries[plain] = Candidate(FUSESTEP, work)
    targets = [
        goals.speedup(plain, at_least=0.95),
        goals.speedup(contenders.WITH_NORMS.name, at_least=setup.by_device(2.5, None)),
    ]
    yield Race(f"AdamW with statistics, {setup.large.name}", entries, targets)


def _training(setup: Setup) -> Iterator[Trial]:
    """AdamW as in training: new gradients and a new rate at every step, and some missing"""
    small = (models.TINY, 2.5), (setup.gpt("small"), 2), (setup.many, 6)
    for model, bound in ((setup.large, None), *small):
        entries = _beside(Work(AdamW, model, churn=True), FUSED)
        title = f"AdamW with new gradients and rates, {model.name}"
        yield Race(
            title, entries, [goals.speedup(FUSED.name, at_least=setup.by_device(bound, None))]
        )
    entries = _beside(Work(AdamW, setup.many, churn=True, missing=0.2), FUSED)
    title = f"AdamW with a changing fifth of the gradients missing, {setup.many.name}"
    goal = goals.speedup(FUSED.name, at_least=setup.by_device(3, None))
    yield Race(title, entries, [goal], with_roof=False)


def _growth(setup: Setup) -> Iterator[Trial]:
    """time at ten times the elements, ten times the tensors and ten times a table's rows"""
    size, count = setup.scaled(setup.by_device(80_000, 800_000)), setup.scaled(2000)
    for what, base, grown in (
        ("elements", models.alike(100, size), models.alike(100, 10 * size)),
        ("tensors", models.alike(count, 256), models.alike(10 * count, 256)),
    ):
        entries, targets = {}, []
        for contender in (FUSESTEP, FUSED):
            before, after = (f"{contender.name}, {model.name}" for model in (base, grown))
            entries[before] = Candidate(contender, Work(AdamW, base))
            entries[after] = Candidate(contender, Work(AdamW, grown))
            is_ours = contender is FUSESTEP
            name, bound = f"growth in time, {contender.name}", 12 if is_ours else None
            targets.append(goals.ratio(name, after, before, at_most=bound))
            if is_ours and what == "tensors":
                targets.append(goals.figure("first step", "first_step_seconds", after, at_most=1))
        yield Race(f"AdamW at ten times the {what}", entries, targets, with_roof=False)

    goal = goals.figure("seconds", "seconds", at_most=2e-4)
    entries = _beside(Work(AdamW, models.alike(1, 256)))
    yield RepeatedUpdate("functional.update_ on one small tensor, repeated", entries, [goal])

    tables = [setup.table(rows, skewed=True) for rows in (10**6, 10**7)]
    entries = {table.name: Candidate(FUSESTEP, Work(SparseAdam, table)) for table in tables}
    before, after = (table.name for table in tables)
    targets = [
        goals.ratio("growth in time", after, before, at_most=2),
        goals.ratio("growth in temporaries", after, before, "extra_bytes", at_most=1.1),
    ]
    yield Race("lazy Adam at ten times the rows", entries, targets, with_roof=False)


def _sharded(setup: Setup) -> Iterator[Trial]:
    """1,000 small DTensors against plain tensors, and memory over 1,000 steps"""
    plain, label = Work(AdamW, models.alike(setup.scaled(1000), 256)), f"{OURS}, plain tensors"
    sharded, title = replace(plain, sharded=True), f"AdamW on DTensors, {plain.model.name}"
    entries = _beside(sharded, FUSED) | {label: Candidate(FUSESTEP, plain)}
    targets = [goals.ratio("time over plain tensors", OURS, label, at_most=2)]
    yield Race(title, entries, [*targets, goals.speedup(FUSED.name)], with_roof=False)
    flat = [
        goals.figure("bytes gained", "grown_bytes", at_most=1e6),
        goals.figure("Python objects gained", "grown_objects", at_most=100),
    ]
    steps = setup.scaled(1000)
    yield LongRun(f"{title}, {steps:,} steps", _beside(sharded), flat, steps)


def _peers(setup: Setup) -> Iterator[Trial]:
    """AdamW against optimi, FlashOptim, pytorch-optimizer and DeepSpeed"""
    peers = [FUSED, contenders.OPTIMI, contenders.PYTORCH_OPTIMIZER, contenders.DEEPSPEED]
    is_rival = contenders.DEEPSPEED.obstacle(setup.session.device) is None
    targets = [goals.speedup(contenders.DEEPSPEED.name, at_least=1.25)] if is_rival else []
    wide = _beside(Work(AdamW, setup.large), *peers)
    yield Race(f"AdamW and peers, {setup.large.name}", wide, targets)
    narrow = _beside(Work(AdamW, setup.large, torch.bfloat16), *peers, contenders.FLASHOPTIM)
    yield Race(f"AdamW and peers in bfloat16, {setup.large.name}", narrow, targets)


def _references(setup: Setup) -> Iterator[Trial]:
    """Adafactor, Schedule-Free, Prodigy and their kin against their reference packages"""
    for name, reference in contenders.REFERENCES.items():
        entries = _beside(Work(optimizers()[name], setup.large), reference)
        targets = [setup.at_the_roof, goals.speedup(reference.name)]
        yield Race(f"{name} and its reference, {setup.large.name}", entries, targets)


def _compiled(setup: Setup) -> Iterator[Trial]:
    """against torch.compile, HeavyBall and torchao, which take minutes to compile"""
    compiled, name = contenders.COMPILED, setup.large.name
    entries = _beside(Work(AdamW, setup.large), compiled, contenders.HEAVYBALL, contenders.TORCHAO)
    yield Race(f"AdamW and compiled peers, {name}", entries)
    goal = goals.speedup(compiled.name, at_least=setup.by_device(None, 1.0))
    entries = _beside(_centered_rmsprop(setup), compiled)
    yield Race(f"centered RMSprop and torch.compile, {name}", entries, [goal])


def _compiled_first_step(setup: Setup) -> Iterator[Trial]:
    """the cold first step of those three on `small`"""
    peers = contenders.COMPILED, contenders.HEAVYBALL, contenders.TORCHAO
    yield ColdStart(
        "first step of AdamW and peers", _beside(Work(AdamW, setup.gpt("small")), *peers)
    )


SUITES: dict[str, Callable[[Setup], Iterable[Trial]]] = {
    "adamw": _adamw,
    "rmsprop": _rmsprop,
    "clipping": _clipping,
    "bfloat16": _bfloat16,
    "sparse": _sparse,
    "memory": _memory,
    "first-step": _first_step,
    "rules": _rules,
    "arithmetic": _arithmetic,
    "int8": _int8,
    "statistics": _statistics,
    "training": _training,
    "growth": _growth,
    "sharded": _sharded,
    "in-backward": in_backward.suite,
    "muon": muon.suite,
    "soap": soap.suite,
    "tables": tables.suite,
    "foreign": foreign.suite,
    "peers": _peers,
    "references": _references,
    "compiled": _compiled,
    "compiled-first-step": _compiled_first_step,
}


def overview() -> str:
    lines = [f"  {name:<21}{inspect.getdoc(suite)}" for name, suite in SUITES.items()]
    default = f"With none: {', '.join(HEADLINE)} (of AdamW only). With `all`: every suite."
    return "\n".join(["\b", "Suites:", *lines, "", default])  # \b keeps the lines apart


def named(names: Iterable[str]) -> list[str]:
    chosen: list[str] = []
    for name in names:
        if name.lower() not in (*SUITES, "all"):
            raise ValueError(f"no suite is called {name!r}; there are {', '.join(SUITES)} and all")
        chosen += SUITES if name.lower() == "all" else [name.lower()]
    return list(dict.fromkeys(chosen))


def trials(
    names: Sequence[str], session: Session, classes: Mapping[str, Class]
) -> list[tuple[str, Trial]]:
    """Each with its suite's name. Nothing is allocated before a trial runs."""
    rules = {name: x for name, x in classes.items() if issubclass(x, Optimizer)}
    others = {name: x for name, x in classes.items() if name not in rules}
    by_rule = ["rules", "first-step"] * bool(rules) + ["foreign"] * bool(others)
    if rules and names and not set(names) & {"rules", "first-step", "arithmetic"}:
        raise ValueError("--rule applies only to the suites rules, first-step and arithmetic")
    if others and names and "foreign" not in names:
        raise ValueError(f"{min(others)} is another library's, so its suite is foreign")
    # Matrix products bound the others, not memory: they have suites of their own.
    shipped = {name: x for name, x in optimizers().items() if not issubclass(x, Muon | SOAP)}
    setup = Setup(session, rules or (shipped if names else {"AdamW": AdamW}), others)
    names = names or by_rule or HEADLINE
    return [(name, trial) for name in names for trial in SUITES[name](setup)]
