"""The commands: `list`, `explain`, `check` and `bench`."""

import inspect
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from fusestep.backends.choice import BackendName, missing_for_gpu
from fusestep.bench import machine, results, runner, suites
from fusestep.bench.session import Session
from fusestep.check import families
from fusestep.cli import arguments, chart, encoding, tables
from fusestep.cli.describe import Sketch, state_table
from fusestep.optim.optimizer import Optimizer
from fusestep.optim.registry import find_or_import, optimizers

app = typer.Typer(
    help="PyTorch optimizers, compiled into one pass over memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Shape = Annotated[str, typer.Option(help="The parameter's shape: 1e8,64 or 100_000_000x64.")]
Dtype = Annotated[str, typer.Option(help="The parameter's dtype.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda[:N]; a GPU if any.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A hyper-parameter or option. Repeatable."),
]

_DEFAULT_SHAPE = "1_000_000x64"
_BACKENDS: dict[str, BackendName] = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "eager": "eager"}


def _console(stderr: bool = False) -> Console:
    """One that prints text as it is, whatever brackets and colons it holds."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file or a pipe needs no wrapping
    return console


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(2) from None


@app.callback()
def _prepare() -> None:
    encoding.spell_what_cannot_be_encoded()


@app.command("list")
def list_rules(
    shape: Shape = _DEFAULT_SHAPE, dtype: Dtype = "float32", assignments: Assignments = None
) -> None:
    """Show each rule's states in order, with their start values and bytes."""
    with _errors_in_one_line():
        form = arguments.shape(shape), arguments.dtype(dtype)
        sketches = [
            Sketch(rule, *form, arguments.settings(rule, assignments or ()))
            for rule in optimizers().values()
        ]
    typer.echo(f"State for {sketches[0].parameter}:\n")
    _console().print(state_table(sketches))


@app.command()
def explain(
    name: Annotated[str, typer.Argument(help="A rule in any letter case, or module:Class.")],
    shape: Shape = _DEFAULT_SHAPE,
    dtype: Dtype = "float32",
    assignments: Assignments = None,
    backend: Annotated[
        str, typer.Option("--backend", "--device", help="cpu, gpu (needs no GPU) or eager.")
    ] = "cpu",
    sparse: Annotated[bool, typer.Option("--sparse", help="For a sparse gradient.")] = False,
    code: Annotated[bool, typer.Option(help="Show the generated code.")] = True,
) -> None:
    """Show a rule's equations, state, passes and generated code. Allocates nothing."""
    with _errors_in_one_line():
        if backend.lower() not in _BACKENDS:
            raise ValueError(f"the back end must be {', '.join(_BACKENDS)}, got {backend!r}")
        if not issubclass(rule := find_or_import(name), Optimizer):
            raise ValueError(
                f"{name} is no rule of fusestep: after a step, call fusestep.explain(optimizer)"
            )
        options = arguments.settings(rule, assignments or ())
        sketch = Sketch(rule, arguments.shape(shape), arguments.dtype(dtype), options, sparse)
        program = sketch.program(_BACKENDS[backend.lower()], code)
    if rule.__doc__:
        typer.echo(inspect.cleandoc(rule.__doc__) + "\n")
    typer.echo(f"State for {sketch.parameter}:\n")
    _console().print(state_table([sketch]))
    typer.echo("\n" + program)


@app.command()
def check(
    device: Device = None,
    name: Annotated[
        str | None, typer.Option("--rule", help="Check this one, or any as module:Class.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Hold each family of kernels against the rule's own math in float64, on this machine."""
    with _errors_in_one_line():
        place = arguments.device(device)
        if place.type == "cuda":
            if missing := missing_for_gpu():
                raise ValueError(f"there are no GPU kernels to check without {missing}")
            torch.cuda.set_device(place)
        if name:
            rule = find_or_import(name)
            chosen = families.of_rule(rule, arguments.settings(rule, assignments or ()), place)
        elif assignments:
            raise ValueError("--set needs --rule")
        else:
            chosen = families.shipped(place)
    typer.echo(f"{machine.processor(place)}, {machine.system()}")
    typer.echo(", ".join(f"{package} {x}" for package, x in machine.versions().items()))
    typer.echo("\n".join(families.host_support()) + "\n")
    statuses = set()
    for title, family in chosen.items():
        status, note = families.examine(family, place, may_refuse=bool(name))
        typer.echo(f"{title:<19}{status:<9}{note}")
        statuses.add(status)
    raise typer.Exit(0 if statuses - {"refused"} == {"ok"} else 1)


@app.command(epilog=suites.overview())
def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...")] = None,
    rules: Annotated[
        list[str] | None,
        typer.Option("--rule", help="For the suites of each rule; or module:Class. Repeatable."),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Turns for each contender.")] = 7,
    device: Device = None,
    scale: Annotated[float, typer.Option(help="Multiplies the size of every model.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    chart_file: Annotated[
        Path | None, typer.Option("--chart", help="Draw the results: .png, .svg or .pdf.")
    ] = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option("--load", help="Show saved JSON and measure nothing. Repeatable."),
    ] = None,
) -> None:
    """Time the step beside the memory roof, torch.optim and the peers that are installed."""
    with _errors_in_one_line():
        chosen = suites.named(names or ())
        if chart_file:
            chart.check_possible(chart_file)
        if saved:
            report = results.load(saved, chosen)
        else:
            if repeats < 1:
                raise ValueError(f"--repeats must be at least 1, got {repeats}")
            if not 0 < scale < math.inf:
                raise ValueError(f"--scale must be a positive number, got {scale}")
            with redirect_stdout(sys.stderr):  # what rules and peers print would spoil the JSON
                session = Session(arguments.device(device), scale, repeats)
                trials = suites.trials(chosen, session, {x: find_or_import(x) for x in rules or ()})
                report = runner.run(trials, session, _console(stderr=True))
        if as_json:
            typer.echo(json.dumps(report, indent=1, allow_nan=False))
        else:
            tables.show(report, _console())
        if chart_file:
            chart.draw(report, chart_file)
        if not saved:
            results.require_sound(report)
