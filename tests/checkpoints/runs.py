"""A tiny training run whose every number follows from a formula, on any machine and release."""

import io

import torch

SHAPES = ((3, 5), (7,), ())
# Half a step of int8's coarsest levels, and what rounding to bfloat16 first adds.
RECODING = 2**-3 + 2**-8
# Of the distance moved: int8 runs that round apart differ as much as `fusestep check` allows one.
INT8_SHARE = 0.05


def wave(shape, phase, dtype):
    """Irregular values in [-1, 1]. Made without a generator, whose numbers may change."""
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).reshape(shape)
    real, imaginary = torch.sin(index * index + phase), torch.cos(3 * index + 2 * phase)
    return (torch.complex(real, imaginary) if dtype.is_complex else real).to(dtype)


def parameters(dtype=torch.float32, shapes=SHAPES, device="cpu"):
    return [wave(x, i + 1, dtype).to(device).requires_grad_() for i, x in enumerate(shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def copies(optimizer):
    """The weights as a new process would have them, after loading the model."""
    return [param.detach().clone().requires_grad_() for param in params_of(optimizer)]


def train(optimizer, steps, sparse=False):
    """Takes the steps in a range. Sparse gradients name every other row, in turns."""
    for step in steps:
        for i, param in enumerate(params_of(optimizer)):
            grad = wave(param.shape, 0.7 * step * step + i, param.dtype).to(param.device)
            grad += 0.25 * param.detach()
            if sparse:
                grad[step % 2 :: 2] = 0
            param.grad = grad.to_sparse(1) if sparse else grad
        optimizer.step()
    return optimizer


def in_float32(optimizer, saved):
    """An optimizer like this one, with float32 state, that has loaded a checkpoint."""
    params = iter(copies(optimizer))
    groups = [
        {"params": [next(params) for _ in group["params"]], "master_bits": group["master_bits"]}
        for group in optimizer.param_groups
    ]
    wide = type(optimizer)(groups, state_dtype=torch.float32)
    wide.load_state_dict(saved)
    return wide


def assert_recoded(optimizer, saved):
    """It holds all the state of a checkpoint with older int8 codes, to the nearest level."""
    found, expected = (
        in_float32(optimizer, x).state_dict()["state"] for x in (optimizer.state_dict(), saved)
    )
    torch.testing.assert_close(found, expected, rtol=RECODING, atol=0, equal_nan=True)
    for index, entry in optimizer.state_dict()["state"].items():
        old = saved["state"][index]
        coded = {key.partition(":")[0] for key in old if key.endswith("scale")}
        assert all(entry[key].dtype == torch.int8 for key in coded)
        assert all(entry[x].equal(old[x]) for x in old if x.partition(":")[0] not in coded)


def through_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")
