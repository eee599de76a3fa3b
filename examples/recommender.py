"""Trains a small DLRM: a table for each feature, their pairwise products, and dense layers.

One module looks up all tables, and one optimizer steps them with a sparse rule and the layers with
AdamW. Under torchrun the tables are split by rows, and the layers are replicated.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import Annotated

import clicks
import torch
import torch.distributed as dist
import training
import typer
from rich.console import Console
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import functional

import fusestep
from fusestep import schedules

WIDTH, HIDDEN, BATCH_SIZE = 16, 64, 512
RATE = 0.01  # of the layers
DECAY = 0.05  # of the tables, whose rows catch up on it when they are named


class TableRule(StrEnum):
    ROWWISE_ADAGRAD = "RowwiseAdagrad"
    PROXIMAL_YOGI = "ProximalYogi"


SETTINGS = {
    TableRule.ROWWISE_ADAGRAD: {"lr_factor": 5, "initial_accumulator_value": 1e-4},
    TableRule.PROXIMAL_YOGI: {"eps": 1e-4, "initial_v": 1e-8, "l1": 1e-6},
}


class Dlrm(nn.Module):
    def __init__(self, data: clicks.Clicks) -> None:
        super().__init__()
        self.bag_sizes = [ids.shape[1] for ids in data.bags.values()]
        shapes = [(int(ids.max()) + 1, WIDTH) for ids in data.bags.values()]
        self.tables = fusestep.EmbeddingBags(shapes, "mean", padding_idx=clicks.PADDING)
        for weight in self.tables.weights:
            nn.init.normal_(weight, std=0.05)
        inputs = len(shapes) * (WIDTH + len(shapes))
        self.layers: nn.Module = nn.Sequential(
            nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        )

    def forward(self, batch: Tensor) -> Tensor:
        """The log loss. Each row is a label, and then the bags."""
        labels, *bags = batch.split([1, *self.bag_sizes], 1)
        ids = torch.cat([x.flatten() for x in bags])  # table by table
        sizes = ids.new_tensor(self.bag_sizes).repeat_interleave(len(batch))
        vectors = self.tables(ids, sizes.cumsum(0) - sizes).unflatten(1, (-1, WIDTH))
        logits = self.layers(torch.cat([vectors, vectors @ vectors.mT], 2).flatten(1))
        return functional.binary_cross_entropy_with_logits(logits, labels.float())


def batches(samples: Tensor, seed: int, device: torch.device) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield samples[torch.randint(len(samples), (BATCH_SIZE,), generator=generator)].to(device)


@contextmanager
def all_ranks(device: torch.device) -> Iterator[DeviceMesh]:
    try:
        yield init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))
        dist.barrier()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def train(
    data: clicks.Clicks,
    rule: TableRule,
    state_dir: Path | None,
    steps: int,
    device: torch.device,
    mesh: DeviceMesh | None,
) -> None:
    rank = mesh.get_rank() if mesh else 0
    console = Console(quiet=rank > 0, markup=False)
    torch.manual_seed(0)
    model = Dlrm(data).to(device)
    rows = ", ".join(
        f"{x} {len(y) - 1:,}" for x, y in zip(data.bags, model.tables.weights, strict=True)
    )
    console.print(f"{len(data.labels):,} samples of {data.name}. Rows: {rows}")
    if mesh:
        fusestep.shard_table(model.tables, mesh)
        model.layers = nn.parallel.DistributedDataParallel(model.layers)
        console.print(f"Each table is split over {mesh.size()} ranks")

    options = {"lr": RATE, "decoupled_decay": DECAY, "lazy": "catch_up", "state_dir": state_dir}
    optimizer = fusestep.Combined(
        fusestep.create(rule.value, model.tables.parameters(), **options, **SETTINGS[rule]),
        fusestep.AdamW(model.layers.parameters(), lr=RATE),
        max_grad_norm=1.0,
    )
    scheduler = fusestep.Scheduler(optimizer, lr=schedules.cosine(RATE, steps, final=RATE / 10))

    samples = torch.column_stack([data.labels, *data.bags.values()])
    seen, held_out = samples.tensor_split([len(samples) - len(samples) // 10])
    parts = held_out.to(device).tensor_split(-(-len(held_out) // BATCH_SIZE))
    before = training.evaluate(model, parts)
    run = training.train(rule.value, model, scheduler, batches(seen, rank, device), steps, console)
    optimizer.catch_up()
    console.print(f"Held-out log loss: {before:.3f} to {training.evaluate(model, parts):.3f}")
    update, step = 1e3 * median(run.optimizer_seconds), 1e3 * median(run.step_seconds)
    console.print(f"Median step: {step:.2f} ms, of which the optimizer takes {update:.2f} ms")


def main(
    csv: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Labels and ids. The default is synthetic."),
    ] = None,
    label: Annotated[str, typer.Option(help="The column of the CSV that holds 0 or 1.")] = "label",
    rule: Annotated[
        TableRule, typer.Option(case_sensitive=False, help="Of the tables.")
    ] = TableRule.ROWWISE_ADAGRAD,
    state_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, writable=True, help="For large state."),
    ] = None,
    steps: training.StepsOption = 400,
    device: training.DeviceOption = "cpu",
) -> None:
    """Train a recommender with a sparse rule on its tables and AdamW on its layers."""
    data = clicks.read(csv, label) if csv else clicks.synthetic()
    with all_ranks(device) if dist.is_torchelastic_launched() else nullcontext() as mesh:
        train(data, rule, state_dir, steps, torch.device(device.type) if mesh else device, mesh)


if __name__ == "__main__":
    typer.run(main)
