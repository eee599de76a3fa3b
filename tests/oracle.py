"""Follows an optimizer with the oracle, and takes snapshots of it."""

import torch

import fusestep
from fusestep.check import oracle
from fusestep.check.oracle import wide


class Oracle(oracle.Oracle):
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
ROTATING = ("SOAP",)  # whose bases are arbitrary where a gradient lacks full rank
RULES = {name: x for name, x in EVERY_RULE.items() if name not in (*MATRIX_RULES, *ROTATING)}
DENSE_ONLY = ("Adafactor", "AdafactorHF", "CAME", *MATRIX_RULES, *ROTATING)
WITH_A_RATE = {"AdafactorHF": {"lr": 0.01, "relative_step": False}}
