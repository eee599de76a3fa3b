"""The reference: a rule's own `update`, run by PyTorch on float64 tensors.

It knows nothing of graphs or kernels. The options are written out again here, in plain PyTorch.
"""

import contextlib
import math

import torch

import fusestep
from fusestep.check.oracle import _clamped, _number, _RealShape


def wide(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor.resolve_conj().resolve_neg()
    return (
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        .double()
        .contiguous()
        .clone()
    )


class Oracle:
    """Follows an optimizer: call `step()` just before each of its steps.

    Rules that use `fusestep.total` are followed only on a single tensor, where it is the identity.
    """

    def __init__(self, optimizer):
        self.optimizer, self.rule = optimizer, type(optimizer)
        self.params, self.states = {}, {}
        self.grad_norm = None

    def __getitem__(self, param):
        if param not in self.params:
            self.params[param] = wide(param)
        return self.params[param]

    def step(self, lazy_rows=None):
        """`lazy_rows` maps a parameter to the only rows that are to change."""
        work = []
        for group in self.optimizer.param_groups:
            values = {name: _number(group[name]) for name in self.rule._fields}
            sign = -1 if values["maximize"] else 1
            for param in group["params"]:
                self[param]
                if param.grad is not None:
                    work.append((param, values, wide(param.grad) * sign * values["rescale_grad"]))
        watched = any(group["skip_nonfinite"] for group in self.optimizer.param_groups)
        if watched and not all(grad.isfinite().all() for _, _, grad in work):
            return
        clipped = [g for _, x, g in work if x["max_grad_norm"] and x["norm_scope"] == "global"]
        self.grad_norm = math.sqrt(sum(grad.square().sum() for grad in clipped))
        for param, values, grad in work:
            self._update(param, values, grad, (lazy_rows or {}).get(param))

    def _update(self, param, values, g, rows):
        stacked = getattr(self.rule._bind(values), "matrix_view", None) == "stack"
        dims = slice(None, -1) if stacked else slice(None, 1)
        width = math.prod(param.shape[len(param.shape[dims]) :]) * (1 + param.is_complex())
        rows_shape = param.shape[dims] if stacked else [math.prod(param.shape[dims])]
        p = self[param].view(*rows_shape, width)
        g = g.reshape(p.shape)
        state = self._state(param, p, values)
        before = {key: x.clone() for key, x in {**state, "p": p}.items() if x.dim() == 2}
        if values["max_grad_norm"]:
            norm = self.grad_norm if values["norm_scope"] == "global" else g.norm().item()
            g = g * torch.tensor(values["max_grad_norm"] / (norm + 1e-6), dtype=g.dtype).clamp(
                max=1
            )
        g = _clamped(g, values["grad_bounds"]) + values["l1_penalty"] * p.sign()
        if values.get("lr") is not None:
            values = values | {"lr": values["lr"] * values["lr_factor"]}
        if values["decoupled_decay"] and values["decoupled_decay"] is not True:
            p *= 1 - values["decoupled_decay"] * (values["lr"] if values["decay_with_lr"] else 1)
        if "step" in state:
            state["step"] += 1
        with contextlib.nullcontext() if p.dim() == param.dim() else _RealShape(p, param):
            self.rule._bind(values).update(p, g, **state)
        p.copy_(_clamped(p, values["param_bounds"]))
        if rows is not None:
            resting = torch.ones(len(p), dtype=torch.bool).index_fill(0, rows.cpu(), False)
            for key, old in before.items():
                {**state, "p": p}[key][resting] = old[resting]

    def _state(self, param, p, values):
        def resolve(reference):
            return values[reference] if isinstance(reference, str) else reference

        def shape(marker):
            if marker.window is not None:
                return (resolve(marker.window),)
            column = (*p.shape[:-2], 1, p.shape[-1])[-p.dim() :]
            shapes = {"element": p.shape, "row": (*p.shape[:-1], 1), "column": column}
            return shapes.get(marker.per, ())

        def start(marker):
            if marker.weights:
                return p.clone()
            state = torch.full(shape(marker), resolve(marker.start), dtype=torch.float64)
            dim = -1 if marker.per == "row" else max(-2, -p.dim())
            return state if marker.keepdim else state.squeeze(dim)

        markers = self.rule._states
        if param not in self.states:
            self.states[param] = {name: start(marker) for name, marker in markers.items()}
        return {
            name: x if markers[name].keepdim else x.view(shape(markers[name]))
            for name, x in self.states[param].items()
        }

    def check(self, tolerance=2e-5):
        """Each parameter is within `tolerance` of the oracle's, relative to its largest value."""
        for param, expected in self.params.items():
            scale = expected.abs().max().item() if expected.numel() else 0
            torch.testing.assert_close(wide(param), expected, rtol=0, atol=tolerance * scale)


def follow(optimizer, steps=3, tolerance=2e-5, gradient=torch.randn_like):
    """Steps with fresh gradients, and checks the result against the oracle."""
    oracle = Oracle(optimizer)
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = gradient(param)
        oracle.step()
        optimizer.step()
    oracle.check(tolerance)
    return oracle


def parameter(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def snapshot(optimizer):
    """Every bit that a step could change."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [sorted(optimizer.state.get(param, {}).items()) for param in params]
    return [bits(param) for param in params], [[(k, bits(x)) for k, x in s] for s in states]


def bits(tensor):
    flat = tensor.detach().cpu().resolve_conj().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


EVERY_RULE = fusestep.optimizers()
MATRIX_RULES = {name: x for name, x in EVERY_RULE.items() if issubclass(x, fusestep.Muon)}
RULES = {name: x for name, x in EVERY_RULE.items() if name not in MATRIX_RULES}  # for any shape
DENSE_ONLY = ("Adafactor", "AdafactorHF", "CAME", *MATRIX_RULES)
WITH_A_RATE = {"AdafactorHF": {"lr": 0.01, "relative_step": False}}
