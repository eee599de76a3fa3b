"""Draws loss curves."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from rich.console import Console


def draw_losses(axes: Axes, curves: dict[str, ArrayLike]) -> None:
    """Each curve is smoothed, and dashed in turn so that two that agree both show."""
    for index, (name, curve) in enumerate(curves.items()):
        losses = np.asarray(curve)
        window = max(1, len(losses) // 30)
        smooth = np.convolve(losses, np.ones(window) / window, mode="valid")
        axes.plot(range(window, len(losses) + 1), smooth, "--" if index % 2 else "-", label=name)
    axes.set(xlabel="step", ylabel="training loss (nats per byte, running mean)")
    axes.grid(alpha=0.3)


def save(figure: Figure, path: Path, console: Console) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    console.print(f"Saved {path}", markup=False, soft_wrap=True)
