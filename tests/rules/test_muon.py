"""Muon and NorMuon against their formulas in float64, and against `torch.optim.Muon`."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
from oracle import bits, follow, parameter, snapshot
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.fx.experimental.proxy_tensor import make_fx

import fusestep
from fusestep.backends import stacks
from fusestep.check.comparison import Comparison
from fusestep.optim.in_backward import preflight
from fusestep.rules import newton_schulz
from fusestep.rules.muon import Muon, NorMuon
from fusestep.rules.newton_schulz import orthogonalize

USUAL = (3.4445, -4.775, 2.0315)
POLAR_EXPRESS = [
    (a / 1.01, b / 1.01**3, c / 1.01**5)
    for a, b, c in [
        (8.28721202, -23.59588652, 17.30038731),
        (4.10705911, -2.94784992, 0.54484311),
        (3.94869085, -2.90890212, 0.55181914),
        (3.31841966, -2.48848802, 0.51004894),
        (2.30065202, -1.66890398, 0.41880731),
    ]
]
FLOAT32 = {"ns_dtype": torch.float32}  # also on a GPU


def by_svd(x, triples=(USUAL,) * 5):
    """The iteration is a polynomial in each singular value."""
    u, s, vh = torch.linalg.svd(x.double().cpu(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-7)
    for a, b, c in triples:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def formulas(grads, lr=0.1, decay=0.0, triples=(USUAL,) * 5, beta2=None, start=None):
    """Where Muon takes one matrix, from zero unless given a start."""
    rows, columns = grads[0].shape
    p, m, v = 0 if start is None else start.double(), 0, 0
    for g in (x.double().cpu() for x in grads):
        m = 0.95 * m + 0.05 * g
        o = by_svd(0.05 * g + 0.95 * m, triples)
        if beta2:
            v = beta2 * v + (1 - beta2) * o.square().mean(1, keepdim=True)
            n = o / (v.sqrt() + 1e-10)
            o = n * o.norm() / (n.norm() + 1e-10)
        p = (1 - lr * decay) * p - lr * math.sqrt(max(1, rows / columns)) * o
    return p


def stepped(grads, rule=Muon, **options):
    param = torch.zeros_like(grads[0]).requires_grad_()
    optimizer = rule([param], **{"lr": 0.1, "weight_decay": 0, **FLOAT32, **options})
    for grad in grads:
        param.grad = grad
        optimizer.step()
    return param.detach().cpu()


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def with_spectrum(rows, columns, values):
    u, v = (torch.linalg.qr(torch.randn(x, len(values)))[0] for x in (rows, columns))
    return u * values @ v.T


SPECTRA = {
    "flat": torch.ones(48),
    "rank 1": torch.ones(1),
    "rank 4": torch.ones(4),
    "four decades": torch.logspace(0, -4, 48),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(48, 48), (48, 200), (144, 48)])
@pytest.mark.parametrize("name", [USUAL, "polar_express"], ids=["usual", "polar_express"])
def test_float32_follows_the_formulas(spectrum, shape, name, fast_device):
    grads = [with_spectrum(*shape, SPECTRA[spectrum]).to(fast_device) for _ in range(3)]
    expected = formulas(grads, triples=[USUAL] * 5 if name == USUAL else POLAR_EXPRESS)
    assert error(stepped(grads, ns_coefficients=name), expected) < 1e-3


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 9])
def test_any_number_of_steps_and_a_triple_for_each(steps):
    triples = [[2 + 0.05 * i, -1.5, 0.5] for i in range(steps)]
    grads = [torch.randn(8, 30)]
    found = stepped(grads, ns_steps=steps, ns_coefficients=triples)
    assert error(found, formulas(grads, triples=triples)) < 1e-4


def test_more_steps_of_polar_express_reach_the_polar_factor():
    found = orthogonalize(torch.randn(2, 9, 20), steps=8, coefficients="polar_express")
    torch.testing.assert_close(torch.linalg.svdvals(found), torch.ones(2, 9))


def test_normuon_follows_its_formulas(fast_device):
    grads = [(torch.randn(40, 12) * torch.rand(40, 1)).to(fast_device) for _ in range(3)]
    assert error(stepped(grads, NorMuon, beta2=0.9), formulas(grads, beta2=0.9)) < 1e-4


@pytest.mark.parametrize("rule", [Muon, NorMuon])
def test_convolutions_experts_and_transposed_weights(rule):
    grads = [torch.randn(6, 4, 3, 5) for _ in range(2)]
    beta2 = 0.95 if rule is NorMuon else None
    flat = formulas([x.flatten(1) for x in grads], beta2=beta2)
    assert error(stepped(grads, rule).flatten(1), flat) < 1e-4
    channels_last = [x.contiguous(memory_format=torch.channels_last) for x in grads]
    assert stepped(channels_last, rule).equal(stepped(grads, rule))
    each = [formulas([x.flatten(0, 1)[i] for x in grads], beta2=beta2) for i in range(24)]
    assert error(stepped(grads, rule, matrices="stack").flatten(0, 1), torch.stack(each)) < 1e-4
    turned = [x.flatten(1).T.contiguous() for x in grads]
    assert error(stepped(turned, rule, transposed=True).T, flat) < 1e-4


@pytest.mark.parametrize("shape", [(4, 16), (16, 4)])
def test_the_unclamped_scale(shape):
    grads = [torch.randn(shape)]
    expected = formulas(grads) * math.sqrt(min(1, shape[0] / shape[1]))
    assert error(stepped(grads, adjust_lr_fn="spectral_unclamped"), expected) < 1e-4


def test_fused_qkv_is_three_matrices():
    grads = [torch.randn(24, 6) for _ in range(2)]
    expected = torch.cat([formulas([x.chunk(3)[i] for x in grads]) for i in range(3)])
    assert error(stepped(grads, split=3), expected) < 1e-4
    assert error(stepped([x.T for x in grads], split=3, transposed=True).T, expected) < 1e-4


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (Muon, {"max_grad_norm": 0.5, "skip_nonfinite": True, "cautious_decay": True}),
        (NorMuon, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "maximize": True}),
    ],
)
def test_each_back_end_follows_the_oracle(rule, options, device):
    params = [parameter(*x, device=device) for x in [(5, 9), (7, 3), (5, 9), (4, 2, 3)]]
    follow(rule(params, lr=0.1, ns_dtype=torch.float64, **options), steps=2)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_bfloat16_follows_torch(options, fast_device):
    ours = [parameter(*x, device=fast_device) for x in [(24, 24), (16, 40), (40, 16)]]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizers = Muon(ours, ns_dtype=torch.bfloat16, **options), torch.optim.Muon(theirs, **options)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert error(a - first, (b - first).double()) < 0.03  # each is 1 to 2% off the formulas


@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_checkpoints_pass_both_ways(order):
    def ours(params, **options):
        return Muon(params, ns_dtype=torch.bfloat16, **options)

    params = [parameter(8, 12)], [parameter(8, 12)]
    make_writer, make_reader = [ours, torch.optim.Muon][::order]
    writer, reader = make_writer(params[0], lr=0.1, momentum=0.8), make_reader(params[1])
    assert isinstance(writer, torch.optim.Muon)
    assert isinstance(reader, torch.optim.Muon)
    params[0][0].grad = torch.randn(8, 12)
    writer.step()
    torch.save(writer.state_dict(), file := io.BytesIO())
    reader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for (param,), optimizer in zip(params, (writer, reader), strict=True):
        param.detach().zero_()
        param.grad = torch.ones(8, 12)
        optimizer.step()
    assert error(params[1][0], params[0][0].double()) < 0.05
    assert order == 1 or reader.param_groups[0]["ns_dtype"] == torch.bfloat16


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_flat", [False, True], ids=["nested", "flattened"])
@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_distributed_checkpoints_pass_both_ways(order, is_flat, tmp_path):
    options = {"options": StateDictOptions(flatten_optimizer_state_dict=is_flat)}
    model, twin = (nn.Linear(12, 8, bias=False) for _ in range(2))
    make_writer, make_reader = [Muon, torch.optim.Muon][::order]
    writer = make_writer(model.parameters(), 0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    reader, model.weight.grad = make_reader(twin.parameters()), torch.randn(8, 12)
    writer.step()
    dcp.save(get_optimizer_state_dict(model, writer, **options), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(twin, reader, **options), checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, reader, state, **options)
    assert reader.state_dict()["param_groups"] == writer.state_dict()["param_groups"]
    torch.testing.assert_close(
        reader.state[twin.weight], writer.state[model.weight], atol=0, rtol=0
    )


def test_format_1_brings_every_keyword_that_it_saved():
    keywords = {"maximize": True, "split": 2, "transposed": True, "cautious_decay": True}
    saved = Muon([parameter(4, 4)], **keywords).state_dict()
    saved["param_groups"][0] |= {"matrices": "flatten", "ns_dtype": None}
    saved["fusestep"]["format"] = 1
    reader = Muon([parameter(4, 4)], matrices="stack", ns_dtype=torch.bfloat16)
    reader.load_state_dict(saved)
    assert reader.state_dict()["param_groups"] == saved["param_groups"]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.03), ({"master_bits": 24}, 0.01), ({"state_dtype": torch.int8}, 0.05)],
)
def test_narrow_storage(options, tolerance, fast_device):
    grads = [torch.randn(48, 100).to(fast_device, torch.bfloat16) for _ in range(3)]
    assert error(stepped(grads, **options), formulas(grads)) < tolerance


@pytest.mark.parametrize("rule", [Muon, NorMuon])
def test_zero_gradients_leave_only_decay_and_empty_tensors_nothing(rule, fast_device):
    params = [parameter(*x, device=fast_device) for x in [(4, 6), (0, 3), (3, 0)]]
    expected = params[0].detach() * 0.95
    for param in params:
        param.grad = torch.zeros_like(param)
    (optimizer := rule(params, lr=0.5, eps=0)).step()
    torch.testing.assert_close(params[0].detach(), expected)
    assert all(x.isfinite().all() for entry in optimizer.state.values() for x in entry.values())


@pytest.mark.parametrize("shape", [(1, 9), (9, 1)])
def test_a_single_row_or_column_is_only_scaled(shape):
    x = torch.randn(shape)
    torch.testing.assert_close(orthogonalize(x), 0.696 * x / x.norm(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_huge_gradients_step_as_at_scale_one(dtype, fast_device):
    grads = [torch.randn(8, 20, device=fast_device)]
    huge = [x * 2.0**120 for x in grads]
    assert stepped(huge, ns_dtype=dtype).equal(stepped(grads, ns_dtype=dtype))
    rank_one = torch.randn(32, 1) @ torch.randn(1, 64)
    assert torch.linalg.matrix_norm(orthogonalize(rank_one, dtype=dtype), 2) < 1.3


@pytest.mark.parametrize("odd", [0, 2.0**-120, 2.0**120, math.nan])
def test_an_odd_matrix_changes_no_bit_of_the_others(odd):
    grad, stack = torch.randn(2, 8, 20) * torch.logspace(0, -30, 8)[:, None], {"matrices": "stack"}
    with_odd = stepped([torch.cat([grad, grad[:1] * odd])], **stack)
    assert bits(with_odd[:2]) == bits(stepped([grad], **stack))


@pytest.mark.parametrize(
    ("dtype", "size", "flushes"),
    [(torch.float32, 1e38, True), (torch.float64, 1e308, True), (torch.float64, 1e-318, False)],
)
def test_the_ends_of_the_range(dtype, size, flushes):
    class Plain(fusestep.Optimizer):
        def update(self, p, g):
            p += orthogonalize(g, eps=0)

    param = torch.zeros(2, 2, dtype=dtype)
    param.grad = torch.eye(2, dtype=dtype) * size
    torch.set_flush_denormal(flushes)
    try:
        Plain([param]).step()
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(param, orthogonalize(torch.eye(2, dtype=dtype)))


@pytest.mark.parametrize("shape", [(8, 8), (8, 20)])
def test_outside_a_rule_it_is_plain_pytorch(shape):
    x = torch.randn(shape)
    expected = orthogonalize(x)
    torch.testing.assert_close(make_fx(lambda x: orthogonalize(x))(x)(x * 128), expected)
    torch.testing.assert_close(torch.vmap(orthogonalize)(x[None])[0], expected)
    with torch.autocast("cpu"):
        assert (orthogonalize(x) - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("shape", [(3, 3), (2, 5)])
def test_outside_a_rule_it_has_a_gradient(shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(orthogonalize, x)


def test_outside_a_rule_it_takes_only_floats():
    with pytest.raises(ValueError, match="real floats"):
        orthogonalize(torch.eye(3, dtype=torch.int64))
    with pytest.raises(TypeError, match="takes a tensor, got ndarray"):
        orthogonalize(torch.eye(3).numpy())


def test_a_step_fades_below_eps_and_a_lower_eps_restores_it():
    grad = torch.randn(8, 20)
    assert stepped([grad * 1e-25]).norm() < 1e-12
    assert error(stepped([grad * 1e-25], eps=1e-30), formulas([grad])) < 1e-4


def test_a_skipped_step_changes_nothing(fast_device):
    params = [parameter(*x, dtype=torch.bfloat16, device=fast_device) for x in [(6, 4), (4,)]]
    optimizer = fusestep.Combined(
        NorMuon(params[:1]), fusestep.AdamW(params[1:]), skip_nonfinite=True, max_grad_norm=1.0
    )
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    params[1].grad[0], before = math.nan, snapshot(optimizer)
    optimizer.step()
    assert snapshot(optimizer) == before
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(7, 13), (128, 128), (16, 4000), (4000, 40)])
def test_a_matrix_has_the_same_bits_in_any_stack(shape, threads):
    grads, before = [torch.randn(shape) for _ in range(3)], torch.get_num_threads()
    params = [torch.zeros(shape, requires_grad=True) for _ in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    try:
        torch.set_num_threads(threads)
        Muon(params, lr=0.1, weight_decay=0).step()
        assert list(map(bits, params)) == [bits(stepped([grad])) for grad in grads]
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("split", [1, 2])
def test_a_matrix_has_the_same_bits_beside_other_shapes(dtype, split):
    shapes = [(2, 3), (14, 7), (10, 10), (18, 20), (8, 16), (20, 12), (66, 65)] * 2
    together, alone = (
        [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes] for _ in range(2)
    )
    for param, twin in zip(together, alone, strict=True):
        param.grad = twin.grad = torch.randn_like(param)
        Muon([twin], split=split).step()
    Muon(together, split=split).step()
    assert list(map(bits, together)) == list(map(bits, alone))


@pytest.mark.parametrize("rule", [Muon, NorMuon])
def test_waves_and_stepping_inside_backward_change_no_bit(rule):
    model = nn.Sequential(*(nn.Linear(*x, bias=False) for x in [(9, 20), (20, 9)] * 3))
    model, batch = model.bfloat16(), torch.randn(4, 9).bfloat16()
    models = [copy.deepcopy(model) for _ in range(3)]
    together, in_waves, inside = (rule(x.parameters(), lr=0.1) for x in models)
    for _ in range(2):
        for each, optimizer, budget in zip(models, (together, in_waves), (1 << 20, 1500)):  # noqa: B905
            optimizer.zero_grad()
            each(batch).square().sum().backward()
            with mock.patch.object(stacks, "budget_on", return_value=budget):
                optimizer.step()
        with mock.patch.object(preflight, "PIECE_BYTES", 1), inside.step_in_backward():
            models[2](batch).square().sum().backward()
    assert [len(x._engine.last_runner.launches) for x in (together, in_waves)] == [1, 3]
    assert snapshot(together) == snapshot(in_waves) == snapshot(inside)


def test_what_is_no_matrix_is_refused_by_name():
    with pytest.raises(ValueError, match=r"Muon: parameter 'bias' is .* \(3,\).*AdamW"):
        Muon(nn.Linear(2, 3).named_parameters())
    with pytest.raises(ValueError, match=r"parameter 0 is torch.complex64.*AdamW"):
        Muon([parameter(2, 2, dtype=torch.complex64)])
    flat = parameter(6)
    flat._is_flat_param = True
    with pytest.raises(ValueError, match=r"parameter 0: FSDP1 .* use FSDP2"):
        Muon([flat])


@pytest.mark.parametrize("rule", [Muon, NorMuon])
def test_a_sparse_gradient_is_refused_by_name(rule):
    table = nn.Embedding(9, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    before = snapshot(optimizer := rule(table.named_parameters()))
    with pytest.raises(ValueError, match=r"parameter 'weight' has a sparse gradient.*AdamW"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coefficients": (1, 2)}, r"ns_coefficients must be \(a finite .*'polar_express'"),
        ({"ns_coefficients": "quintic"}, "ns_coefficients must be"),
        ({"ns_coefficients": (1, 2, math.nan)}, "ns_coefficients must be"),
        ({"ns_coefficients": [USUAL] * 3}, "a triple for each of the 5 steps"),
        ({"ns_steps": 100}, "ns_steps must be"),
        ({"ns_dtype": torch.int8}, "computes in one of"),
        ({"lazy": True}, "lazy=True cannot"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Muon([parameter(4, 4)], **options)


def test_an_uneven_split_is_refused_before_anything_changes():
    params = [parameter(6, 4), parameter(7, 4)]
    for param in params:
        param.grad = torch.ones_like(param)
    before = snapshot(optimizer := Muon(params, split=3))
    with pytest.raises(fusestep.RuleError, match=r"(?s)7 by 4 cannot be split.* parameter 1"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.gpu
def test_a_gpu_step_never_syncs_and_replays_in_a_graph():
    ours = [parameter(*x, device="cuda") for x in [(8, 20), (8, 20), (7, 5)]]
    twins = copy.deepcopy(ours)
    optimizer, reference = (
        NorMuon(x, lr=0.1, max_grad_norm=1.0, skip_nonfinite=True) for x in (ours, twins)
    )
    for a, b in zip(ours, twins, strict=True):
        a.grad = b.grad = torch.randn_like(a)
    optimizer.step()
    try:
        torch.cuda.set_sync_debug_mode("error")
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(2):
        graph.replay()
    for _ in range(4):
        reference.step()
    assert snapshot(optimizer) == snapshot(reference)


def test_a_dtype_is_saved_as_text_and_loaded_as_a_dtype():
    writer, reader = (Muon([torch.ones(3, 4)], ns_dtype=x) for x in (torch.bfloat16, None))
    saved = writer.state_dict()
    assert saved["param_groups"][0]["ns_dtype"] == "torch.bfloat16"
    reader.load_state_dict(saved)
    assert reader.param_groups[0]["ns_dtype"] == torch.bfloat16


@pytest.mark.parametrize(
    ("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)]
)
def test_the_default_is_the_processors_fastest_dtype(has_bfloat16, dtype, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_CPU_HAS_BFLOAT16", has_bfloat16)
    grads = [torch.randn(48, 100) for _ in range(3)]
    afresh = type("Afresh", (Muon,), {})  # whose programs are its own
    found, expected = torch.zeros(2, 48, 100)
    optimizers = afresh([found]), Muon([expected], ns_dtype=dtype)
    for found.grad in grads:
        expected.grad = found.grad
        for optimizer in optimizers:
            optimizer.step()
    assert found.equal(expected)
    assert Comparison(afresh, shapes=((96, 64),)).error(torch.device("cpu")) <= 1


@pytest.mark.parametrize("shape", [(520, 530), (1100, 513)])
def test_large_matrices_whose_symmetric_products_go_in_bands(shape):
    param, grad = torch.zeros(shape), torch.randn(shape) * torch.logspace(0, -3, shape[1])
    param.grad = grad
    fusestep.Muon([param], lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
    expected = -0.2 * max(shape) ** 0.5 * fusestep.orthogonalize(grad.double())
    assert (param - expected).norm() < 1e-3 * expected.norm()
