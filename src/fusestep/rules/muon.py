"""Rules that orthogonalise the momentum of each matrix."""

from dataclasses import KW_ONLY
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from fusestep.language.fields import OPTION, Decay, Float, Range
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.cautious import Switch, decay_cautiously
from fusestep.rules.newton_schulz import Triple, orthogonalize

Coefficients = Triple | tuple[Triple, ...] | Literal["polar_express"]


def _divisor(count: Float) -> Tensor:
    return torch.as_tensor(count, dtype=torch.float64).clamp(min=1)


class Muon(Optimizer, torch.optim.Muon):
    """Momentum, orthogonalised by Newton-Schulz steps, as `torch.optim.Muon`.

        m ← μ·m + (1 − μ)·g;  O = orthogonalize((1 − μ)·g + μ·m), or of m without `nesterov`
        p ← (1 − lr·weight_decay)·p − lr·s·O
        s = √max(1, rows / columns), with "spectral_unclamped" √(rows / columns), and with
            "match_rms_adamw" 0.2·√max(rows, columns)

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024). Use it for
    hidden matrices only; `MuonAdamW` finds them. Unlike `torch.optim`'s, it computes in float32 on
    a CPU without bfloat16, unless `ns_dtype` says otherwise. It takes a convolution as one matrix,
    and with `matrices="stack"` each expert as its own. `split=3` takes a fused QKV as three
    matrices, and `transposed` says that the outputs are the columns, as in GPT-2.
    """

    _matrices_only: ClassVar[bool] = True

    lr: Float = 1e-3
    weight_decay: Float = 0.1
    momentum: Float = 0.95
    nesterov: bool = True
    ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315)
    eps: Float = 1e-7
    ns_steps: Annotated[int, Range(ge=0, lt=100)] = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None
    _: KW_ONLY
    # torch.optim's has none of these, and a distributed checkpoint must have its reader's keys.
    maximize: Switch = False
    ns_dtype: Annotated[torch.dtype | None, OPTION] = None
    matrices: Annotated[Literal["flatten", "stack"], OPTION] = "flatten"
    split: Annotated[int, Range(ge=1), OPTION] = 1
    transposed: Switch = False
    cautious_decay: Switch = False

    @property
    def matrix_view(self) -> str:
        return self.matrices

    def update(self, p: Tensor, g: Tensor, momentum_buffer: Tensor) -> None:
        self.descend(p, self.direction(g, momentum_buffer))

    def direction(self, g: Tensor, average: Tensor) -> Tensor:
        average.lerp_(g, 1 - self.momentum)
        return self.orthogonalized(g.lerp(average, self.momentum) if self.nesterov else average)

    def orthogonalized(self, x: Tensor) -> Tensor:
        return orthogonalize(
            x,
            steps=self.ns_steps,
            coefficients=self.ns_coefficients,
            eps=self.eps,
            dtype=self.ns_dtype,
            split=(1, self.split) if self.transposed else (self.split, 1),
        )

    def descend(self, p: Tensor, direction: Tensor) -> None:
        outputs, inputs = self.sides(p)
        outputs = outputs / self.split
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * outputs.clamp(min=inputs).sqrt()
        elif self.adjust_lr_fn == "spectral_unclamped":
            scale = (outputs / inputs).sqrt()
        else:
            scale = (outputs / inputs).clamp(min=1).sqrt()
        if self.weight_decay and self.cautious_decay:
            decay_cautiously(p, direction, self.lr * self.weight_decay)
        elif self.weight_decay:
            p *= 1 - self.lr * self.weight_decay
        p.addcmul_(-self.lr * scale, direction)

    def sides(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers of a matrix's outputs and inputs."""
        is_stack = self.matrices == "stack"
        rows = _divisor(p.shape[-2 if is_stack else 0])
        columns = _divisor(p.shape[-1] if is_stack else p.numel() / rows)
        return (columns, rows) if self.transposed else (rows, columns)

    def check(self) -> None:
        self.orthogonalized(torch.empty(0, 0))


class NorMuon(Muon):
    """Muon with a rate of its own for each output neuron.

        v ← β2·v + (1 − β2)·(the mean of O² in each row);  N = O / (√v + 1e-10)
        and then Muon's step with N·‖O‖ / (‖N‖ + 1e-10) in place of O

    Li et al., "NorMuon: making Muon more efficient and scalable" (2025). Use it in place of Muon,
    for one more value in each row. The defaults are Muon's. A convolution's row is an output
    channel, and the norms span all pieces of a `split` matrix.
    """

    beta2: Decay = 0.95

    def update(  # type: ignore[override]
        self,
        p: Tensor,
        g: Tensor,
        momentum_buffer: Tensor,
        second_momentum_buffer: Annotated[Tensor, State(per="row")],
        transposed_second_momentum: Annotated[Tensor, State(per="column")],
    ) -> None:
        direction = self.direction(g, momentum_buffer)
        dims = (-2, -1) if self.matrices == "stack" else (0, 1)
        outputs, inputs = dims[::-1] if self.transposed else dims
        average = transposed_second_momentum if self.transposed else second_momentum_buffer
        squares = direction.square().sum(inputs, keepdim=True)
        average.lerp_(squares / self.sides(p)[1], 1 - self.beta2)
        factor = 1 / (average.sqrt() + 1e-10)
        before, after = (
            x.sum(outputs, keepdim=True).sqrt() for x in (squares, squares * factor * factor)
        )
        self.descend(p, direction * (factor * before / (after + 1e-10)))
