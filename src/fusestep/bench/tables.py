"""The `tables` suite: many tables against FBGEMM, masks, missed decay and state in files."""

import importlib.util
import statistics
import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusestep.bench import goals, memory, timing
from fusestep.bench.check import WrongResult
from fusestep.bench.entrant import failure_noted_in
from fusestep.bench.results import OURS, Row
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup
from fusestep.bench.trials import Trial
from fusestep.rules.adagrad import RowwiseAdagrad
from fusestep.rules.adam import Adam
from fusestep.tables.embedding_bags import EmbeddingBags

FBGEMM, PLAIN, DENSE = "FBGEMM", f"{OURS}, plain lookups", f"{OURS}, every row"
FUSED, LAZY, IN_MEMORY = f"{OURS}, fuse_lookups", f"{OURS}, lazy=True", f"{OURS}, in memory"
_LR, _EPS = 0.01, 1e-8
_BAG = 5  # ids
_SKEW = 4  # ids are uniform numbers to this power
_BATCHES = 4  # that take turns
_LONG_RUN = 75  # seconds, in which Linux writes changed pages back twice
_SPLATS = (3, 3, 3, 45, 1, 4)  # a Gaussian's position, scale, colours, opacity and rotation


class Tables(NamedTuple):
    rows: Sequence[int]
    width: int
    batch: int


class Trainer(NamedTuple):
    weights: Sequence[Tensor]
    step: Callable[[], object]


@dataclass
class _Turns(Trial):
    """Contenders that are more than an optimizer's step, each checked before it is timed."""

    builders: Mapping[str, Callable[[torch.device], Trainer]] = field(default_factory=dict)
    elements: int = 0

    def _rows(self) -> dict[str, Row]:
        return {
            x: Row(label=x, contender=x.partition(",")[0], status="ok", elements=self.elements)
            for x in self.builders
        }

    def _measure(self, rows: dict[str, Row], places: Mapping[str, Any], session: Session) -> None:
        timed = {}
        for label, build in self.builders.items():
            if label == FBGEMM and not _has_fbgemm():
                rows[label].update({"status": "skipped", "note": "fbgemm_gpu is not installed"})
                continue
            with failure_noted_in(rows[label]):
                self._check(label, session.device)
                step = timing.Timed(build(session.device).step)
                rows[label]["first_step_seconds"] = timing.seconds(step, session.device)
                rows[label]["extra_bytes"] = memory.peak_extra_bytes(step.step, session.device)
                timing.seconds(step, session.device, _BATCHES)  # touches every page of the state
                timed[label] = step
        for label, times in timing.take_turns(timed, session.repeats, session.device).items():
            rows[label].update({"seconds": times.median, "quartiles": [times.low, times.high]})

    @abstractmethod
    def _check(self, label: str, device: torch.device) -> None:
        """Raises `WrongResult` if a small copy of the work does not follow the formula."""


def _require(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    pairs = zip(found, expected, strict=True)
    error = torch.stack([(x.detach() - y).abs().max() for x, y in pairs]).max().item()
    if not error < _LR / 100:
        raise WrongResult(f"its weights are off by {error:.1e}, with a rate of {_LR}")


def _batches(tables: Tables, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids by batch, table, sample and place in the bag, and the gradient of each table's output."""
    generator, count = torch.Generator().manual_seed(0), len(tables.rows)
    uniform = torch.rand(_BATCHES, count, tables.batch, _BAG, generator=generator).double()
    ids = (uniform**_SKEW * torch.tensor(tables.rows)[:, None, None]).long()
    grads = torch.randn(count, tables.batch, tables.width, generator=generator)
    return ids.to(device), grads.to(device)


def _ours(tables: Tables, device: torch.device, **options: Any) -> Trainer:
    bags = EmbeddingBags([(rows, tables.width) for rows in tables.rows], device=device)
    optimizer = RowwiseAdagrad(map(nn.init.zeros_, bags.weights), lr=_LR, eps=_EPS, **options)
    ids, grads = _batches(tables, device)
    batches, grad = cycle(ids), torch.cat(grads.unbind(), 1)

    def step() -> None:
        bags(next(batches)).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(list(bags.weights), step)


def _separate(tables: Tables, device: torch.device, is_fused: bool) -> Trainer:
    weights = (torch.zeros(rows, tables.width, device=device) for rows in tables.rows)
    bag = partial(nn.EmbeddingBag.from_pretrained, freeze=False, mode="sum", sparse=True)
    bags = nn.ModuleList(map(bag, weights))
    optimizer = RowwiseAdagrad(bags.parameters(), lr=_LR, eps=_EPS)
    if is_fused:
        optimizer.fuse_lookups(bags)
    ids, grads = _batches(tables, device)
    batches, grads_by_table = cycle(map(Tensor.unbind, ids)), grads.unbind()

    def step() -> None:
        outputs = [bag(its) for bag, its in zip(bags, next(batches), strict=True)]
        torch.autograd.backward(outputs, grads_by_table)
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(list(bags.parameters()), step)


def _has_fbgemm() -> bool:
    return importlib.util.find_spec("fbgemm_gpu") is not None


def _fbgemm(tables: Tables, device: torch.device) -> Trainer:
    ops = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    if device.type == "cuda":
        place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, tables.width, *place) for rows in tables.rows],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=_LR,
        eps=_EPS,
    )
    weights = [x.zero_() for x in module.split_embedding_weights()]
    ids, grads = _batches(tables, device)
    batches, grad = cycle(ids.flatten(1)), torch.cat(grads.unbind(), 1)
    offsets = torch.arange(0, ids[0].numel() + 1, _BAG, device=device)
    return Trainer(weights, lambda: module(next(batches), offsets).backward(grad))


_TRAINERS: dict[str, Callable[[Tables, torch.device], Trainer]] = {
    OURS: _ours,
    FUSED: partial(_separate, is_fused=True),
    PLAIN: partial(_separate, is_fused=False),
    FBGEMM: _fbgemm,
}


class _Lookups(_Turns):
    def _check(self, label: str, device: torch.device) -> None:
        tables = Tables((3, 50, 1000), 32, 64)
        trainer = _TRAINERS[label.partition(" on ")[0]](tables, device)
        ids, grads = _batches(tables, device)
        expected = [torch.zeros_like(x) for x in trainer.weights]
        sums = [x.new_zeros(len(x), 1) for x in expected]
        for batch in ids:
            trainer.step()
            for weight, sum, named, grad in zip(expected, sums, batch, grads, strict=True):
                each = grad.repeat_interleave(_BAG, 0)
                dense = torch.zeros_like(weight).index_add_(0, named.flatten(), each)
                sum.add_(dense.square().mean(1, keepdim=True))
                weight.sub_(_LR * dense / (sum.sqrt() + _EPS))
        _require(trainer.weights, expected)


def _masks(rows: int, share: float, device: torch.device) -> Tensor:
    draws = torch.rand(_BATCHES, rows, generator=torch.Generator().manual_seed(0))
    return (draws < share).to(device)


def _masked(rows: int, widths: Sequence[int], share: float | None, device: torch.device) -> Trainer:
    params = [torch.zeros(rows, width, device=device, requires_grad=True) for width in widths]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = Adam(params, lr=_LR)
    masks = cycle([None] if share is None else _masks(rows, share, device))
    return Trainer(params, lambda: optimizer.step(rows=next(masks)))


class _Masks(_Turns):
    def _check(self, label: str, device: torch.device) -> None:
        """Adam's first step is the rate."""
        share = 1 if label == DENSE else 0.5
        trainer = _masked(100, _SPLATS, None if label == DENSE else share, device)
        trainer.step()
        _require(trainer.weights, [-_LR * _masks(100, share, device)[0, :, None]] * len(_SPLATS))


_DECAYING: dict[str, Callable[[Tables, torch.device], Trainer]] = {
    label: partial(_ours, lazy=lazy, decoupled_decay=0.1)
    for label, lazy in ((OURS, "catch_up"), (LAZY, True), (DENSE, False))
}


class _Decay(_Turns):
    def _check(self, label: str, device: torch.device) -> None:
        """Rows that the last step has named are those of the dense run, unless they are lazy."""
        tables = Tables((50,), 32, 64)
        trainers = [_DECAYING[x](tables, device) for x in (label, DENSE)]
        steps = 1 if label == LAZY else _BATCHES
        for trainer in trainers * steps:
            trainer.step()
        named = _batches(tables, device)[0][steps - 1].unique()
        _require(*([x.weights[0].detach()[named]] for x in trainers))


def _lazy_adam(rows: int, ids: int, state_dir: str | None) -> Trainer:
    """Each step has new ids, so that in time all pages of the state are written."""
    table, generator = torch.zeros(rows, 64), torch.Generator().manual_seed(0)
    optimizer, values = Adam([table], lr=_LR, state_dir=state_dir), torch.ones(ids, 64)
    named = (torch.rand(64, 1, ids, generator=generator).double() ** _SKEW * rows).long()
    grads = cycle(
        torch.sparse_coo_tensor(x, values, table.shape, check_invariants=False) for x in named
    )

    def step() -> None:
        table.grad = next(grads)
        optimizer.step()

    return Trainer([table], step)


@dataclass
class _Files(Trial):
    """Long enough to count the steps that follow a write-back, whose pages all fault again."""

    size: tuple[int, int] = (0, 0)  # rows and ids

    def _rows(self) -> dict[str, Row]:
        return {x: Row(label=x, contender=OURS, status="ok") for x in (OURS, IN_MEMORY)}

    def _measure(self, rows: dict[str, Row], places: Mapping[str, Any], session: Session) -> None:
        trainers = _lazy_adam(*self.size, tempfile.gettempdir()), _lazy_adam(*self.size, None)
        for trainer in trainers * 64:
            trainer.step()
        if not torch.equal(*(x.weights[0] for x in trainers)):
            raise WrongResult("its weights are not those of state in memory")
        times: list[list[float]] = [[], []]
        end = time.perf_counter() + _LONG_RUN * session.scale
        while len(times[0]) < 2 or time.perf_counter() < end:
            for trainer, its in zip(trainers, times, strict=True):
                its.append(timing.seconds(timing.Timed(trainer.step), session.device))
        for row, its in zip(rows.values(), times, strict=True):
            low, median, high = statistics.quantiles(its, method="inclusive")
            row.update({"seconds": median, "quartiles": [low, high]})
            row["mean_seconds"] = statistics.mean(its)


def suite(setup: Setup) -> Iterator[Trial]:
    """26 tables against FBGEMM, a mask of rows, decay that catches up, and state in files"""
    rows = [setup.scaled(round(10 ** (3 + i / 10))) for i in range(26)]
    batch, bound = setup.scaled(2048), setup.by_device(1.25, None)
    for width in (32, 128):
        yield _Lookups(
            f"lookup, backward and row-wise Adagrad, 26 tables of width {width}, "
            f"{26 * batch * _BAG:,} skewed ids",
            {},
            [
                *[goals.speedup(FBGEMM, at_least=bound)] * _has_fbgemm(),
                *map(goals.speedup, (FUSED, PLAIN)),
            ],
            {x: partial(build, Tables(rows, width, batch)) for x, build in _TRAINERS.items()},
            sum(rows) * width,
        )

    larger = f"{OURS} on ten times the rows"
    sizes = {OURS: rows, larger: [10 * x for x in rows]}
    growth = [
        goals.ratio("growth in time", larger, OURS, at_most=2),
        goals.ratio("growth in temporaries", larger, OURS, "extra_bytes", at_most=1.1),
    ]
    builders = {label: partial(_ours, Tables(x, 16, batch)) for label, x in sizes.items()}
    yield _Lookups("26 tables at ten times the rows", {}, growth, builders, sum(rows) * 16)

    count = setup.scaled(10**6)
    for name, widths in (("rows of width 64", (64,)), ("Gaussians in six tensors", _SPLATS)):
        labels = {share: f"{OURS}, {share:.0%} of the rows" for share in (0.05, 0.7)}
        builders = {x: partial(_masked, count, widths, share) for share, x in labels.items()}
        builders[DENSE] = partial(_masked, count, widths, None)
        targets = [
            goals.ratio(
                f"speed-up at {x:.0%}", DENSE, labels[x], at_least=setup.by_device(least, None)
            )
            for x, least in ((0.05, 3), (0.7, 0.9))
        ]
        title = f"Adam under a mask, {count:,} {name}"
        yield _Masks(title, {}, targets, builders, count * sum(widths))

    builders = {x: partial(build, Tables(rows, 32, batch)) for x, build in _DECAYING.items()}
    title = 'lazy="catch_up" on 26 tables of width 32'
    yield _Decay(title, {}, list(map(goals.speedup, (LAZY, DENSE))), builders, sum(rows) * 32)

    if not setup.session.on_gpu:
        targets = [
            goals.ratio("median speed, of that in memory", IN_MEMORY, OURS, at_least=0.9),
            goals.ratio("mean speed, likewise", IN_MEMORY, OURS, "mean_seconds", at_least=0.5),
        ]
        title = f"lazy Adam with state_dir, {setup.table(10**6, True).name}"
        yield _Files(title, {}, targets, (count, setup.scaled(65536)))
