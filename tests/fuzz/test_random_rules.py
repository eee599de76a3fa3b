"""Random rules against PyTorch in float64.

A random formula has no useful error bound: one rounding may flip a comparison. So each rule runs
twice. Once it records every line, and each line is checked, to a few units in the last place,
against PyTorch on the operands that the back end itself had. Then it runs as written, and must
store the same values, as far as its sums agree: it may walk a tensor, and so add, in another order.
In bfloat16, it must store a neighbour of what it stores in float32.
"""

import math
from dataclasses import replace

import pytest
import torch
from campaign import lengths, one_of, run
from expressions import PICK_EITHER_ZERO, Record, disagree, rule_of, special_values, ulp
from hypothesis import strategies as st
from oracle import bits
from random_rules import INPUTS, MARKERS, REDUCTIONS, STATES, WIDTH, compute, draw_rule

from fusestep import State

EXAMPLES = {"eager": 20, "cpu": 20, "gpu": 2}
SMALL_SHAPES = [(3, 5), (1,), (37,), (2, 3, 4), (), (4, 32), (2, 33)]
LARGE_SHAPES = [(33, 35), (300, 257), (2, 131, 3), (3, 4200)]
F64 = torch.float64

ULPS = {"exp": 2, "log": 3, "tanh": 4, "pow": 32, "rsqrt": 2, "sqrt": 1}  # the rest are exact
ULPS |= {"expm1": 3, "log1p": 4, "sin": 3, "cos": 3, "sigmoid": 4, "softplus": 6}
ULPS |= dict.fromkeys(("atan2", "arctan2", "atan", "arctan", "log2", "log10"), 4) | {"tan": 7}
COMPOUND = ("addcmul", "addcdiv", "lerp")
SUMS = ("sum", "mean", "norm 1", "norm 2", "var", "std")


def noise(shape, dtype, wildness):
    """Ordinary numbers, of which a share is special or of any magnitude."""
    specials = special_values(dtype)
    special = specials[torch.randint(len(specials), shape)]
    limit = math.log(torch.finfo(dtype).max)
    magnitude = torch.empty(shape, dtype=dtype).uniform_(-limit, limit).exp()
    extreme = torch.randn(shape, dtype=dtype) * magnitude
    chance = torch.rand(shape)
    wild = torch.where(chance < wildness / 2, special, extreme)
    return torch.where(chance < wildness, wild, torch.randn(shape, dtype=dtype))


def draw_tensors(draw, shapes, view):
    """For each parameter, every input of a rule."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    tensors, shapes = [], [x for x in shapes if len(x) > 1 or view != "stack"]
    for _ in range(draw(st.integers(1, 3))):
        shape, dtype = one_of(draw, shapes), one_of(draw, [torch.float32, F64])
        wildness = one_of(draw, [0.5, 0, 0.02])
        inputs = {name: noise(shape, dtype, wildness) for name in ("p", "g", "elements")}
        rows, columns = (math.prod(shape[:1]), 1), (1, *shape[1:])[: len(shape)]
        if view == "stack":
            rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
        inputs["rows"], inputs["columns"] = (noise(x, dtype, wildness) for x in (rows, columns))
        inputs["weights"] = inputs["p"]
        inputs["scalar"] = noise((), F64, wildness)
        inputs["window"] = noise((WIDTH,), F64, wildness)
        inputs["k"] = torch.tensor(one_of(draw, [0.75, 0.0, -3.0, 1e-40, 1e200]), dtype=F64)
        tensors.append(inputs)
    return tensors


def step(rule, records, tensors, device, **options):
    """For each parameter, its value and its states after one step. `records` are by line."""

    def body(self, p, g, **states):
        results = rule.run(self.k, p, g, states)
        for number, record in records.items():
            record.write(states, results[number])

    markers = STATES | {name: x for one in records.values() for name, x in one.states.items()}
    markers["weights"] = State(weights=True)
    params = [inputs["p"].to(device, copy=True) for inputs in tensors]
    pairs = list(zip(params, tensors, strict=True))
    groups = [{"params": [p], "k": x["k"].item()} for p, x in pairs]
    optimizer = rule_of(body, markers, matrix_view=rule.view)(groups, **options)
    for param, inputs in pairs:
        param.grad = inputs["g"].to(device, copy=True)
        optimizer.state[param] = {name: inputs[name].to(device, copy=True) for name in STATES}
    optimizer.step()
    assert all(bits(param.grad) == bits(inputs["g"]) for param, inputs in pairs)
    return [optimizer.state[param] | {"p": param} for param in params]


def as_seen(tensor, extent, view):
    """A rule sees a tensor as a stack of matrices, or as one matrix."""
    if view == "stack":
        return tensor[..., :1, :] if extent == "matrix" else tensor
    is_flattened = extent in ("element", "column")
    return tensor.reshape(math.prod(tensor.shape[:1]), -1) if is_flattened else tensor


def read_line(rule, number, record, states):
    line = as_seen(record.read(states), rule.values[number].extent, rule.view)
    return line.bool() if rule.values[number].is_mask else line


def sums_in_use(rule):
    """Those that the rule's writes need. Recording them gives its kernels no other walk."""
    used = set(rule.writes.values())
    for number, value in reversed(list(enumerate(rule.values))):
        used.update(value.operands if number in used else ())
    return [number for number in sorted(used) if rule.values[number].op in (*SUMS, "total")]


def is_extreme(x, dtype):
    """Whether a product of three such numbers could leave the dtype's range."""
    info, size = torch.finfo(dtype), x.abs()
    return x.isfinite() & (x != 0) & ((size > info.max ** (1 / 3)) | (size < info.tiny ** (1 / 3)))


def elementwise_bound(name, operands, unrounded, expected, dtype):
    """The error allowed, and the lanes where PyTorch's own result depends on its code path."""
    allowance, open_lanes = ULPS.get(name, 0) * ulp(expected, dtype), torch.tensor(False)
    if name in COMPOUND:
        x, y, _ = operands
        terms = x.abs() + (y.abs() if name == "lerp" else 0) + (expected - x).abs()
        allowance = 4 * ulp(terms, dtype)
        for operand in unrounded:  # two scalars meet in float64, before they overflow
            open_lanes = open_lanes | is_extreme(operand, dtype)
    elif name == "pow":  # these exponents become roots and products, if they are constants
        x, y = operands
        open_lanes = (y.abs() == 0.5) & ((x == 0) | (x == -math.inf))
        open_lanes = open_lanes | (((y == -2) | (y == 3)) & is_extreme(x, dtype))
    elif name == "copysign":
        open_lanes = operands[1].isnan()
    elif name == "sigmoid":  # as in PyTorch, exp overflows before the result is zero
        open_lanes = (-operands[0]).to(dtype).exp().isinf() & operands[0].isfinite()
    elif name == "floor_divide":  # the quotient is rounded before it is made whole
        x, y = operands
        allowance, open_lanes = (
            2 * ulp(expected, dtype),
            is_extreme(x, dtype) | is_extreme(y, dtype),
        )
    elif name == "remainder":
        x, y = operands
        open_lanes = is_extreme(x, dtype) | is_extreme(y, dtype)
    return allowance, open_lanes


def sum_bound(name, sizes, count, expected, dtype):
    """Likewise for a sum in any order of `count` terms, whose finite magnitudes add to `sizes`."""
    allowance = ulp(expected, dtype) + (count + 2) * ulp(sizes, F64)
    if name in ("var", "std"):
        error = 4 * (count + 2) * ulp(sizes.square(), F64)
        error = error if name == "var" else error / expected.double().maximum(error.sqrt())
        return ulp(expected, dtype) + error, (sizes.square() * count * 4).isinf()
    if name == "norm 2":  # squares may be subnormal
        return allowance + math.sqrt(count * 5e-324), (sizes.square() * count).isinf()
    return allowance, (sizes * count * 2).isinf()


def finite_sizes(x):
    return x.abs().nan_to_num(0, 0, 0)


def dtype_of(value, inputs):
    return F64 if value.extent in ("all", "tensor", "window") else inputs["p"].dtype


def reference(value, lines, all_lines, dtype):
    """A line's value by PyTorch, the error allowed, and the lanes that have no one answer."""
    operands = [lines[i] for i in value.operands]
    if value.op == "total":
        terms = torch.stack([each[value.operands[0]] for each in all_lines])
        return terms.sum(), *sum_bound("sum", finite_sizes(terms).sum(), 3, terms.sum(), F64)
    if value.op in REDUCTIONS:
        x = operands[0].double()
        expected = compute(value, [x]).to(dtype)
        if value.op in ("amax", "amin", "norm inf"):
            return expected, 0, torch.tensor(False)
        sizes = compute(replace(value, op="sum"), [finite_sizes(x)])
        return expected, *sum_bound(value.op, sizes, lines[0].numel() + WIDTH, expected, dtype)
    rounded = [x if x.dtype == torch.bool else x.to(dtype).double() for x in operands]
    expected = compute(value, rounded).to(dtype)
    return expected, *elementwise_bound(value.op, rounded, operands, expected, dtype)


def check_lines(rule, lines, all_lines, inputs, counts):
    for number, (value, actual) in enumerate(zip(rule.values, lines, strict=True)):
        if value.op == "input":
            given = as_seen(inputs[value.detail], value.extent, rule.view)
            assert not disagree(actual, given, 0).any()
            continue
        dtype = dtype_of(value, inputs)
        expected, allowance, open_lanes = reference(value, lines, all_lines, dtype)
        signed = value.op not in (*COMPOUND, *PICK_EITHER_ZERO, *REDUCTIONS, "total")
        wrong = disagree(actual, expected, allowance, signed) & ~open_lanes
        if wrong.any():
            shown = [actual, expected, *(lines[i] for i in value.operands if signed)]
            first = [x.expand_as(wrong)[wrong][0].item() for x in shown]
            pytest.fail(f"line {number}, {value}: result, PyTorch's, operands: {first}")
        left_open = int(open_lanes.expand_as(wrong).sum())
        counts.update({"values checked": wrong.numel() - left_open, "left open": left_open})


def check_sums(rule, records, all_lines, tensors, runs):
    """Returns the lines that follow from a sum which these runs have rounded otherwise."""
    reordered = set()
    for number, value in enumerate(rule.values):
        if reordered.intersection(value.operands):
            reordered.add(number)
            continue
        each = zip(all_lines, tensors, runs, strict=True)
        for lines, inputs, states in each if number in records else ():
            actual = read_line(rule, number, records[number], states)
            expected, allowance, open_lanes = reference(
                value, lines, all_lines, dtype_of(value, inputs)
            )
            assert not (disagree(actual, expected, allowance, False) & ~open_lanes).any(), value
            if disagree(actual, lines[number], 0).any():
                reordered.add(number)
    return reordered


def check_writes(rule, lines, inputs, after, left_open=()):
    for name in (x for x in ("p", *STATES) if rule.writes.get(x) not in left_open):
        actual, expected = after[name].cpu(), inputs[name]
        if name in rule.writes:
            extent = next(x.extent for x in INPUTS if x.detail == name)
            actual = as_seen(actual, extent, rule.view)
            expected = lines[rule.writes[name]].to(actual.dtype)
        flushable = name != "p" and torch.finfo(actual.dtype).tiny
        allowance = torch.where(expected.abs() < flushable, expected.abs().double(), 0)
        assert not disagree(actual, expected, allowance, name == "p").any(), name


def check_random_rule(draw, device, counts, shapes, most_lines, seen):
    rule = draw_rule(draw, most_lines)
    tensors = draw_tensors(draw, shapes, rule.view)
    records = {i: Record(f"line{i}", MARKERS[x.extent]) for i, x in enumerate(rule.values)}
    sums = {i: records[i] for i in sums_in_use(rule)}
    recorded, plain = step(rule, records, tensors, device), step(rule, sums, tensors, device)
    all_lines = [[read_line(rule, *x, states) for x in records.items()] for states in recorded]
    reordered = check_sums(rule, sums, all_lines, tensors, plain)
    counts.update(rules=1, lines=len(rule.values), tensors=len(tensors))
    counts["rules with a reordered sum"] += bool(reordered)
    for lines, inputs, first, second in zip(all_lines, tensors, recorded, plain, strict=True):
        check_lines(rule, lines, all_lines, inputs, counts)
        check_writes(rule, lines, inputs, first)
        check_writes(rule, lines, inputs, second, reordered)
    seen |= {value.op for value in rule.values}
    counts["distinct operations"] = len(seen)


@lengths
def test_random_rules(effort, device, request):
    is_interpreted = request.node.callspec.params["device"] == "gpu" and device.type == "cpu"
    shapes, most_lines = (SMALL_SHAPES, 10) if is_interpreted else (SMALL_SHAPES + LARGE_SHAPES, 20)
    seen = set()
    run(
        lambda *given: check_random_rule(*given, shapes, most_lines, seen),
        EXAMPLES,
        request,
        device,
    )


def with_loud_nans(x):
    """Every bit of the fraction set, so that rounding by addition would carry out of it."""
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    return x.view(kind).masked_fill(x.isnan(), torch.iinfo(kind).max).view(x.dtype)


def check_random_rule_in_bfloat16(draw, device, counts, most_lines):
    # A sum's order and a NaN's sign are a kernel's own affair.
    rule = draw_rule(draw, most_lines, without=[*SUMS, "copysign"])
    dtypes = dict.fromkeys(("p", "g", "elements", "weights"), torch.bfloat16)
    dtypes |= dict.fromkeys(("rows", "columns"), torch.float32)
    narrow = {
        name: with_loud_nans(x.to(dtypes.get(name, F64)))
        for name, x in draw_tensors(draw, [*SMALL_SHAPES, (33, 35)], rule.view)[0].items()
    }
    wide = {name: x.float() if name in dtypes else x for name, x in narrow.items()}
    rounding = one_of(draw, ["stochastic", "nearest"])
    (actual,) = step(rule, {}, [narrow], device, rounding=rounding)
    (expected,) = step(rule, {}, [wide], device)
    for name in ("p", "elements"):
        ours, exact = actual[name].cpu().float(), expected[name].cpu()
        lower = exact.view(torch.int32) & -0x10000
        neighbours = (lower + 0x10000 * (exact.view(torch.int32) != lower)).int(), lower
        fits = torch.stack([ours == x.view(torch.float32) for x in neighbours]).any(0)
        if name != "p":  # a subnormal may round up before it is flushed
            tiny = torch.finfo(torch.float32).tiny
            fits |= (exact.abs() < tiny) & (ours.abs() <= tiny)
        assert torch.where(exact.isnan(), ours.isnan(), fits).all(), name
        counts["values checked"] += ours.numel()
    counts["rules"] += 1


@lengths
def test_random_rules_in_bfloat16(effort, device, request):
    examples = {"eager": 10, "cpu": 60, "gpu": 3}
    run(lambda *given: check_random_rule_in_bfloat16(*given, 12), examples, request, device)
