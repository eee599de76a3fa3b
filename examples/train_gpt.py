"""Trains a small GPT twice, with fusestep and with `torch.optim`, and compares the two."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import gpt
import plots
import recipes
import torch
import torch.distributed as dist
import training
import tuning
import typer
import watching
from corpus import TextOption
from matplotlib.figure import Figure
from rich.console import Console
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard


@contextmanager
def all_ranks(device: torch.device) -> Iterator[DeviceMesh]:
    """Joins the processes that torchrun started. Each takes the GPU of its local rank."""
    if not dist.is_torchelastic_launched():
        raise typer.BadParameter("start the script with torchrun", param_hint="--fsdp")
    if device.type != "cpu":
        torch.accelerator.set_device_index(dist.get_node_local_rank())
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield init_device_mesh(device.type, (dist.get_world_size(),))
    finally:
        dist.destroy_process_group()


def compare(
    rule: str,
    text: Path | None,
    steps: int,
    device: torch.device,
    mesh: DeviceMesh | None,
    plot: Path,
) -> None:
    rank = 0 if mesh is None else mesh.get_rank()
    console, corpus = Console(quiet=rank > 0), gpt.byte_corpus(text, device)
    held_out, results = corpus.held_out_batches(gpt.HELD_OUT_BATCHES), []
    for is_ours, name in ((True, rule), (False, recipes.torch_counterpart(rule))):
        model = gpt.GPT(seed=0).to(device)
        if mesh is not None:
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        settings, size = recipes.SETTINGS[name], sum(p.numel() for p in model.parameters())
        if is_ours:
            optimizer, label = recipes.for_model(name, model, **settings), f"fusestep.{name}"
        else:
            optimizer = recipes.torch_optimizer(name, model.parameters(), **settings)
            label = recipes.label(optimizer)
        console.print(f"{label} on {size:,} parameters: {settings}")

        before = training.evaluate(model, held_out)
        scheduler, batches = recipes.schedule(optimizer, steps), corpus.training_batches(seed=rank)
        run = training.train(label, model, scheduler, batches, steps, console)
        if is_ours:
            optimizer.eval()  # the averaged weights, if the rule has any
        results.append((run, before, training.evaluate(model, held_out)))

    if rank == 0:
        console.print(training.comparison(results))
        figure = Figure(layout="constrained")
        plots.draw_losses(figure.subplots(), {run.name: run.losses for run, *_ in results})
        figure.axes[0].legend()
        plots.save(figure, plot, console)


def main(
    optimizer: recipes.RuleOption = "AdamW",
    text: TextOption = None,
    steps: training.StepsOption = gpt.STEPS,
    device: training.DeviceOption = "cpu",
    fsdp: Annotated[bool, typer.Option("--fsdp", help="Shard over torchrun's processes.")] = False,
    plot: Annotated[Path, typer.Option(dir_okay=False)] = Path("out/train_gpt.png"),
    tune: Annotated[
        bool, typer.Option("--tune", help="Compare with AdamW instead, at several rates.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Draw each layer's updates and a bad batch instead.")
    ] = False,
) -> None:
    """Train a small GPT with fusestep, and again with torch.optim."""
    if fsdp and (tune or watch):
        raise typer.BadParameter("--tune and --watch run in one process", param_hint="--fsdp")
    if watch:
        plots.save(watching.draw(optimizer, steps, gpt.byte_corpus(text, device)), plot, Console())
        return
    if tune:
        Console().print(tuning.beside_adamw(optimizer, steps, gpt.byte_corpus(text, device)))
        return
    with all_ranks(device) if fsdp else nullcontext() as mesh:
        compare(optimizer, text, steps, torch.device(device.type) if fsdp else device, mesh, plot)


if __name__ == "__main__":
    typer.run(main)
