"""Fused lookups, beside plain ones on a copy of the model."""

import copy
import io

import pytest
import torch
from checkpoints.runs import through_file
from oracle import DENSE_ONLY, RULES, bits
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusestep

IDS = torch.tensor([3, 3, 0, 7, 3, 2, 1, 0, 7])


def is_deferred(bag):
    """Whether no row has been written for each id."""
    return bool(getattr(bag.weight.grad, "parts", None))


class Twins:
    def __init__(self, rule=fusestep.Adagrad, options=None, device="cpu", width=5, **bag):
        self.plain = nn.EmbeddingBag(9, width, sparse=True, **{"mode": "sum"} | bag).to(device)
        self.fused = copy.deepcopy(self.plain)
        options = {"lr": 0.1, "initial_accumulator_value": 1} if options is None else options
        self.reference, self.optimizer = (rule(x.parameters(), **options) for x in self.models)
        self.handle = self.optimizer.fuse_lookups(self.fused)

    @property
    def models(self):
        return self.plain, self.fused

    def backward(self, *inputs, is_fused=True):
        inputs = [x if x is None else x.to(self.plain.weight.device) for x in inputs]
        for model in self.models:
            model(*inputs).sin().sum().backward()
        assert is_fused is None or is_deferred(self.fused) == is_fused

    def step(self, **tolerances):
        for optimizer in (self.reference, self.optimizer):
            optimizer.step()
            optimizer.zero_grad()
        assert_close(self.fused.weight, self.plain.weight, **tolerances)


QUICK = ("RowwiseAdagrad", "ProximalYogi", "Momentum", "Lamb")
SPARSE = [x for x in RULES if x not in DENSE_ONLY]


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in SPARSE]
)
def test_every_rule_has_the_bits_of_plain_lookups(name):
    twins = Twins(RULES[name], {})
    for ids in (IDS, IDS[3:]):
        twins.backward(ids.view(3, -1))
        twins.step(rtol=0, atol=0)


FORMS = {
    "matrix": (IDS.view(3, 3).t(), None),
    "offsets": (IDS, torch.tensor([0, 0, 2, 2, 6, 9])),
    "last offset": (IDS.int(), torch.tensor([0, 2, 9, 9]).int()),
}


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("form", FORMS)
def test_bags_of_every_form(form, mode, padding, fast_device):
    options = {"mode": mode.replace("weighted", "sum"), "padding_idx": padding}
    twins = Twins(device=fast_device, include_last_offset=form == "last offset", **options)
    ids, offsets = FORMS[form]
    twins.backward(ids, offsets, torch.randn(ids.shape) if mode == "weighted" else None)
    twins.step()


def test_long_weighted_runs_with_padding(device):
    twins, ids = Twins(device=device, padding_idx=2), IDS.repeat(12)
    twins.backward(ids, torch.arange(0, 108, 5), torch.randn(108))
    twins.backward(IDS, torch.tensor([0, 4]))
    twins.step()


@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (1000, "float64"), (64, "bfloat16")])
def test_widths_and_dtypes(width, dtype, fast_device):
    twins = Twins(device=fast_device, width=width, dtype=getattr(torch, dtype))
    for ids in ([3, 3, 3, 7], [3, 2, 1, 0]):
        twins.backward(torch.tensor(ids), torch.tensor([0]))
        twins.step()


def test_no_ids_and_only_padding():
    twins = Twins(fusestep.Adam, {}, padding_idx=0)
    twins.backward(IDS[:0], torch.tensor([0, 0]), is_fused=None)
    twins.backward(torch.zeros(2, 2, dtype=torch.long), is_fused=None)
    twins.step()
    twins.backward(torch.zeros(2, 2, dtype=torch.long))
    twins.step()
    assert twins.optimizer.state[twins.fused.weight]["step"] == 2


def test_one_id_many_times_is_accurate_and_repeatable(fast_device):
    ids, grad = torch.full((100_000,), 2), torch.rand(25_000, 19)
    results, threads = set(), torch.get_num_threads()
    for count in (3, threads):
        torch.set_num_threads(count)
        bag = nn.EmbeddingBag.from_pretrained(torch.zeros(5, 19), False, mode="sum", sparse=True)
        optimizer = fusestep.SGD(bag.to(fast_device).parameters(), lr=1)
        with optimizer.fuse_lookups(bag):
            starts = torch.arange(0, len(ids), 4, device=fast_device)
            bag(ids.to(fast_device), starts).backward(grad.to(fast_device))
        optimizer.step()
        results.add(bits(bag.weight))
    assert_close(bag.weight[2].double().cpu(), -4 * grad.double().sum(0), rtol=1e-6, atol=0)
    assert len(results) == 1


def test_accumulation_and_global_clipping_beside_dense_layers(fast_device):
    device = fast_device
    plain = nn.Sequential(nn.EmbeddingBag(9, 5, sparse=True), nn.Linear(5, 2)).to(device)
    fused, norms = copy.deepcopy(plain), []
    for model, batches in ((plain, [IDS.view(3, 3)]), (fused, IDS.view(3, 1, 3))):
        parts = fusestep.RowwiseAdagrad(model[0].parameters()), fusestep.SGD(model[1].parameters())
        optimizer = fusestep.Combined(*parts, max_grad_norm=0.1)
        if model is fused:
            optimizer.fuse_lookups(model)
        for batch in batches:
            model(batch.to(device)).square().sum().backward()
        assert is_deferred(model[0]) == (model is fused)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    assert_close(*norms, rtol=1e-5, atol=0)
    assert_close(fused.state_dict(), plain.state_dict())


def test_inputs_and_gradients_may_be_overwritten_before_the_step():
    twins = Twins()
    twins.plain(IDS.view(3, 3), None, torch.ones(3, 3)).backward(torch.ones(3, 5))
    given = IDS.view(3, 3).clone(), torch.ones(3, 3), torch.ones(3, 5)
    twins.fused(given[0], None, given[1]).backward(given[2])
    for tensor in given:
        tensor.fill_(100)
    twins.step()


def test_learned_sample_weights_get_their_gradient():
    twins, weights = Twins(), torch.randn(3, 3, requires_grad=True)
    outputs = [x(IDS.view(3, 3), None, weights).sin().sum() for x in twins.models]
    assert_close(*(torch.autograd.grad(x, weights, retain_graph=True) for x in outputs))
    sum(outputs).backward()
    assert is_deferred(twins.fused)
    twins.step()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_table_that_is_also_used_elsewhere(is_sparse):
    twins = Twins()
    twins.backward(IDS.view(3, 3), None, torch.randn(3, 3))
    for model in twins.models:
        nn.functional.embedding(IDS[5:], model.weight, sparse=is_sparse).cos().sum().backward()
    twins.step()


def scaled_by_hand(model, optimizer):
    model.weight.grad.data = model.weight.grad.data / 4


def unscaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(optimizer)


def zeroed_and_added_to(model, _):
    other = model.weight.grad.clone()
    model.zero_grad(set_to_none=False)
    norms = model.weight.grad.coalesce().values().norm(dim=1)
    model.weight.grad.data.add_(other)
    return norms


USES = {
    "zeroed, and added to": zeroed_and_added_to,
    "dropped": lambda model, _: model.zero_grad(),
    "zeroed": lambda model, _: model.zero_grad(set_to_none=False),
    "stepped": lambda _, optimizer: optimizer.step(),
    "norm": lambda model, _: model.weight.grad.coalesce().values().norm(),
    "clipped by value": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "clipped by norm": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "halved": lambda model, _: model.weight.grad.mul_(0.5).to_dense(),
    "edited values": lambda model, _: model.weight.grad._values().clamp_(-0.1, 0.1).sum(),
    "replaced": lambda model, _: setattr(model.weight, "grad", -model.weight.grad),
    "replaced data": scaled_by_hand,
    "unscaled": unscaled,
    "moved": lambda model, _: model.cpu().double().float().weight,
    "copied": lambda model, _: copy.deepcopy(model.weight.grad).to_dense(),
    "saved": lambda model, _: through_file(model.weight.grad).to_dense(),
}


@pytest.mark.parametrize("more", [False, True])
@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_gradient_gives_what_plain_lookups_give(use, more):
    twins, results = Twins(fusestep.AdamW, {"lr": 0.1, "eps": 1}, padding_idx=2), []
    twins.backward(IDS.view(3, 3))
    for model, optimizer in zip(twins.models, (twins.reference, twins.optimizer), strict=True):
        try:
            results.append(USES[use](model, optimizer))
        except RuntimeError as error:
            results.append("Could not run" in str(error))
    assert_close(*results)
    if more:
        twins.backward(IDS[None, 3:], is_fused=None if use == "replaced" else True)
    twins.step()


def test_another_librarys_optimizer_takes_over():
    twins = Twins()
    twins.reference, twins.optimizer, _ = (
        *(torch.optim.SparseAdam(x.parameters(), 0.1) for x in twins.models),
        twins.optimizer,
    )
    before = bits(twins.fused.weight)
    twins.backward(IDS.view(3, 3))
    twins.step()
    assert bits(twins.fused.weight) != before


def test_a_hook_after_accumulation_finds_the_gradient():
    twins = Twins()
    for model in twins.models:
        model.weight.register_post_accumulate_grad_hook(lambda x: [x.grad.mul_(3), None][1])
    twins.backward(IDS.view(3, 3), is_fused=None)
    twins.step()


def test_whoever_needs_the_gradient_gets_it():
    twins, ids = Twins(padding_idx=3, mode="mean"), IDS.view(3, 3)
    grads = [torch.autograd.grad(x(ids).sin().sum(), x.weight)[0] for x in twins.models]
    assert_close(*(x.to_dense() for x in grads))
    for model in twins.models:
        model.weight.register_hook(lambda grad: grad * 2)
    twins.backward(ids, is_fused=False)
    twins.step()


def test_it_is_undone_by_its_handle_and_absent_from_copies():
    twins, file = Twins(), io.BytesIO()
    torch.save(twins.fused, file)
    file.seek(0)
    for other in (copy.deepcopy(twins.fused), torch.load(file, weights_only=False)):
        assert type(other) is nn.EmbeddingBag
        assert_close(other.weight, twins.fused.weight)
    twins.handle.remove()
    assert type(twins.fused) is nn.EmbeddingBag
    twins.backward(IDS.view(3, 3), is_fused=False)


def test_only_its_own_sparse_bags_are_fused():
    class Doubled(nn.EmbeddingBag):
        def forward(self, ids):
            return 2 * super().forward(ids)

    bags = [Doubled(9, 2, sparse=True), nn.EmbeddingBag(9, 2), nn.EmbeddingBag(9, 2, sparse=True)]
    optimizer = fusestep.SGD([x.weight for x in bags[:2]], lr=1)
    optimizer.fuse_lookups(nn.ModuleList(bags))
    expected = bags[0].weight[4].detach() - 2
    sum(bag(torch.tensor([[4]])).sum() for bag in bags).backward()
    assert list(map(is_deferred, bags)) == [True, False, False]
    optimizer.step()
    assert_close(bags[0].weight[4], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    twins, factor = Twins(), torch.ones((), requires_grad=True)
    for model in twins.models:
        run = lambda x, model=model: (model(IDS.view(3, 3)) * x).sin()  # noqa: E731
        checkpoint(run, factor, use_reentrant=reentrant).sum().backward()
    assert is_deferred(twins.fused)
    twins.step()


def test_inside_backward_with_a_tied_layer_and_an_earlier_batch(monkeypatch):
    monkeypatch.setattr("fusestep.optim.in_backward.preflight.PIECE_BYTES", 0)
    twins = Twins()
    twins.backward(IDS.view(3, 3))
    losses = [(x(IDS[None]) @ x.weight.t()).sin().sum() for x in twins.models]
    losses[0].backward()
    with twins.optimizer.step_in_backward():
        losses[1].backward()
    twins.step()
    assert twins.optimizer.state[twins.fused.weight]["step"] == 1


def test_a_loss_scale_is_applied_and_backs_off():
    twins, scaler = Twins(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in (torch.inf, 1):
        scaler.scale(twins.fused(IDS.view(3, 3)).sin().sum() * factor).backward()
        scaler.step(twins.optimizer)
        scaler.update()
        if factor > 1:
            twins.fused.zero_grad()
    assert scaler.get_scale() == 512
    assert twins.optimizer.state[twins.fused.weight]["step"] == 1
    twins.fused.zero_grad()
    twins.plain(IDS.view(3, 3)).sin().sum().backward()
    twins.step()


def test_a_nan_that_reaches_no_row_is_no_overflow():
    twins, ids = Twins(padding_idx=0), torch.tensor([[0, 0], [1, 2]])
    sizes = (ids != 0).sum(1, keepdim=True)
    for model, optimizer in zip(twins.models, (twins.reference, twins.optimizer), strict=True):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.where(sizes > 0, model(ids) / sizes.sqrt(), 0).sum()).backward()
        scaler.step(optimizer)
    assert twins.optimizer.skipped_steps == 0
    assert_close(twins.fused.weight, twins.plain.weight)


def test_a_negative_padding_and_narrow_offsets():
    twins = Twins(mode="mean")
    for model in twins.models:
        model.padding_idx = -2
    twins.backward(IDS, torch.tensor([0, 2, 6], dtype=torch.uint8))
    twins.step()


def test_backward_and_step_write_no_row_for_each_id():
    twins, ids = Twins(fusestep.RowwiseAdagrad, {}, width=256), torch.randint(9, (16, 128))
    twins.backward(ids)
    twins.step()
    loss = twins.fused(ids).sum()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
        twins.optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < ids.numel() * 256 * 4 / 8


@pytest.mark.gpu
def test_backward_and_masked_steps_never_sync():
    twins = Twins(fusestep.RowwiseAdagrad, {"max_grad_norm": 1}, "cuda", mode="mean", padding_idx=0)
    points = torch.zeros(9, 3, device="cuda", requires_grad=True)
    optimizer, points.grad = fusestep.SGD([points], lr=1), torch.ones_like(points)
    inputs, mask = (IDS.repeat(9).cuda(), torch.tensor([0, 2, 50]).cuda()), (IDS > 2).cuda()
    for mode in ("default", "error"):
        for _ in range(2):
            twins.plain(*inputs).sin().sum().backward()
        loss = sum(twins.fused(*inputs).sin().sum() for _ in range(2))
        torch.cuda.set_sync_debug_mode(mode)
        try:
            loss.backward()
            twins.optimizer.step()
            twins.optimizer.zero_grad()
            optimizer.step(rows=mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        twins.step()
    assert torch.equal(points[:, 0], -2.0 * mask)


def test_writes_to_the_table_between_a_lookup_and_its_backward_do_no_harm():
    twins = Twins(max_norm=1.0)
    for model, optimizer in zip(twins.models, (twins.reference, twins.optimizer), strict=True):
        for loss in [model(ids[None]).sin().sum() for ids in (IDS[:4], IDS[4:])]:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(twins.fused.weight, twins.plain.weight)


def test_a_table_frozen_after_its_lookup_stays():
    twins = Twins()
    loss, before = twins.fused(IDS[None]).sum(), bits(twins.fused.weight)
    twins.fused.requires_grad_(False)
    loss.backward()
    twins.optimizer.step()
    assert bits(twins.fused.weight) == before


def test_using_one_tables_gradient_leaves_that_of_a_table_of_its_shape_alone():
    bags = nn.ModuleList(nn.EmbeddingBag(5, 2, mode="sum", sparse=True) for _ in range(2))
    fusestep.SGD(bags.parameters()).fuse_lookups(bags)
    for round in range(2):
        sum(bag(torch.tensor([[i + round]])).sum() for i, bag in enumerate(bags)).backward()
        bags[0].weight.grad.mul_(3)
        for i, bag in enumerate(bags):
            expected = torch.zeros(5, 2).index_fill_(0, torch.tensor(i + round), 1 if i else 3)
            assert torch.equal(bag.weight.grad.to_dense(), expected)
        bags.zero_grad()
