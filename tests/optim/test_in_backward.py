"""A step inside backward has the bits of the separate step, or is refused."""

import copy
import gc
import warnings
import weakref
from functools import partial
from typing import Annotated

import pytest
import torch
from oracle import EVERY_RULE, parameter, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.optim.in_backward import preflight

WITH_A_TOTAL = {"GlobalYellowFin", "Prodigy"}
COMPACT = {"state_dtype": torch.int8, "master_bits": 24}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(preflight, "PIECE_BYTES", 3000)


class Net(nn.Module):
    """With a tied weight, an unused and a frozen one, and tensors on both sides of the budget."""

    def __init__(self, dtype=torch.float32, device="cpu", sparse=False, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(70, 64, sparse=sparse)
        self.layers = nn.Sequential(
            nn.Linear(64, 8, bias), nn.Tanh(), nn.Linear(8, 8, bias), nn.Linear(8, 64, bias)
        )
        self.head, self.unused = nn.Linear(64, 70, bias=False), nn.Linear(3, 3, bias)
        self.layers[2].weight.requires_grad_(False)
        if not sparse:
            self.head.weight = self.table.weight
        self.to(device, dtype)

    def forward(self, step, through=lambda layers, x: layers(x)):
        ids = (torch.arange(9, device=self.head.weight.device) * (step + 3)) % 70
        return self.head(through(self.layers, self.table(ids))).float().square().mean()


def separately(optimizer, loss):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def inside(optimizer, loss):
    with optimizer.step_in_backward():
        loss().backward()


def both_ways(build, steps=3, loss=Net.forward, **net):
    results = []
    for take in (separately, inside):
        model = Net(**net)
        optimizer = build(model)
        for step in range(steps):
            take(optimizer, lambda: loss(model, step))  # noqa: B023
        assert all(param.grad is None for param in model.parameters())
        results.append(optimizer)
    assert snapshot(results[0]) == snapshot(results[1])
    return results


@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.sampled(3)
def test_every_rule_has_the_same_bits_also_after_a_resume(name, fast_device):
    model = Net(torch.bfloat16, fast_device, bias="Muon" not in name)
    optimizer = EVERY_RULE[name](model.parameters(), **COMPACT)
    if name in WITH_A_TOTAL:
        with pytest.raises(ValueError, match=r"total needs every gradient first: call step\(\)"):
            inside(optimizer, lambda: model(0))
        assert len(optimizer.state) == 0
        return
    twin = copy.deepcopy(model)
    reference = EVERY_RULE[name](twin.parameters(), **COMPACT)
    for step in range(4):
        if step == 2:
            saved, optimizer = (
                optimizer.state_dict(),
                EVERY_RULE[name](model.parameters(), **COMPACT),
            )
            optimizer.load_state_dict(saved)
        inside(optimizer, lambda: model(step))  # noqa: B023
        separately(reference, lambda: twin(step))  # noqa: B023
    assert snapshot(optimizer) == snapshot(reference)


def test_every_back_end(device):
    both_ways(lambda model: fusestep.SGD(model.parameters(), 0.1, 0.9), 2, device=device)


def test_combined_with_a_sparse_table_and_a_norm_for_each_tensor():
    def build(model):
        table, *dense = model.parameters()
        parts = fusestep.RowwiseAdagrad([table]), fusestep.Lamb(dense)
        return fusestep.Combined(*parts, max_grad_norm=0.01, norm_scope="tensor")

    separate, fused = both_ways(build, sparse=True)
    torch.testing.assert_close(fused.grad_norm, separate.grad_norm, rtol=1e-14, atol=0)


def test_shared_state_moves_once():
    class Clocked(fusestep.Optimizer):
        def update(self, p, g, clock: Annotated[torch.Tensor, fusestep.State(per="all")]):
            p -= g / clock.add_(1)

    _, optimizer = both_ways(lambda model: Clocked(model.parameters()))
    assert {entry["clock"].item() for entry in optimizer.state.values()} == {3}


def test_activation_checkpointing():
    def loss(model, step):
        return model(step, lambda layers, x: checkpoint(layers, x, use_reentrant=False))

    both_ways(lambda model: fusestep.AdamW(model.parameters(), 0.1), loss=loss)


def test_earlier_batches_accumulate_and_an_earlier_gradient_is_stepped():
    results = []
    for take in (separately, inside):
        model = Net()
        optimizer = fusestep.AdamW(model.parameters())
        (model(0) + model.unused.weight.sum()).backward()
        take(optimizer, lambda: model(1))  # noqa: B023
        results.append(snapshot(optimizer))
    assert results[0] == results[1]
    assert optimizer.state[model.unused.weight]["step"] == 1


def test_a_gradient_is_freed_before_the_next_layer_has_one():
    model, alive = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4))), []
    optimizer, grads = fusestep.AdamW(model.parameters()), []

    def note(param):
        alive.append(sum(grad() is not None for grad in grads))
        grads.append(weakref.ref(param.grad))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    for _ in range(2):
        inside(optimizer, lambda: model(torch.ones(32)).sum())
    assert alive == [0] * 8


def test_hooks_and_schedulers_see_one_step_whatever_a_trainer_calls_next():
    model, calls = Net(), []
    optimizer = fusestep.SGD(model.parameters(), lr=0.5, max_grad_norm=torch.inf)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: calls.append(("pre", snapshot(optimizer))))
    optimizer.register_step_post_hook(lambda *_: calls.append(("post", snapshot(optimizer))))
    before = snapshot(optimizer)
    inside(optimizer, lambda: model(0))
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    after, norm = snapshot(optimizer), optimizer.grad_norm
    optimizer.step()
    optimizer.zero_grad()
    assert calls == [("pre", before), ("post", after)]
    assert (snapshot(optimizer), optimizer.grad_norm) == (after, norm)
    optimizer.step(lambda: inside(optimizer, lambda: model(1)))
    assert [name for name, _ in calls] == ["pre", "post"] * 2


def has_hooks(model):
    return any(param._post_accumulate_grad_hooks for param in model.parameters())


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"max_grad_norm": 1}, 'norm_scope="tensor"'), ({"skip_nonfinite": True}, r"call step\(\)")],
)
def test_options_that_need_every_gradient_are_refused_on_entry(options, advice):
    model = Net()
    optimizer = fusestep.AdamW(model.parameters())
    inside(optimizer, lambda: model(0))
    optimizer.param_groups[0] |= options
    with pytest.raises(ValueError, match=advice):
        inside(optimizer, lambda: pytest.fail("entered"))
    assert not has_hooks(model)


FAULTS = {
    "freed": lambda o, p: o.state[p]["exp_avg"].untyped_storage().resize_(0),
    "resized": lambda o, p: setattr(p, "data", p.new_ones(9, 64)),
    "overlapping": lambda o, p: setattr(p, "data", o.param_groups[0]["params"][0].data[:8]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_can_be_seen_on_entry_is_refused_there(fault):
    model = Net()
    optimizer = fusestep.AdamW(model.named_parameters())
    for step in range(3):
        inside(optimizer, lambda: model(step))  # noqa: B023
    FAULTS[fault](optimizer, model.layers[0].weight)
    with pytest.raises(ValueError, match=r"layers\.0\.weight"):
        inside(optimizer, lambda: pytest.fail("entered"))


@pytest.mark.parametrize("scaled_before", [False, True])
def test_a_loss_scale_is_refused(scaled_before):
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = fusestep.AdamW(model.parameters())
    before, loss = snapshot(optimizer), model(0)
    loss = scaler.scale(loss) if scaled_before else loss
    with pytest.raises(ValueError, match="GradScaler"):
        inside(optimizer, lambda: loss if scaled_before else scaler.scale(loss))
    assert snapshot(optimizer) == before
    loss = None
    inside(optimizer, lambda: model(0))  # a scaler that serves another optimizer is no obstacle
    assert scaler.scale(torch.ones(())) == 65536


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_gradient_is_an_error_and_no_second_update(reentrant, size):
    weight, x = parameter(size), torch.ones(size, requires_grad=True)
    optimizer, start = fusestep.SGD([("shared", weight)], lr=1), weight.detach().clone()

    def twice():
        if not reentrant:
            (weight * x).sum().backward()
            return (weight * x).sum()
        once = checkpoint(lambda y: y + weight, x, use_reentrant=True)
        return checkpoint(lambda y: y + weight, once, use_reentrant=True).sum()

    with pytest.raises(RuntimeError, match="'shared' got a second gradient") as caught:
        inside(optimizer, twice)
    has_stepped = weight.nbytes > preflight.PIECE_BYTES
    assert torch.equal(weight, start - 1 if has_stepped else start)
    assert ("1 of 1 parameters: parameter 'shared'" in caught.value.__notes__[0]) == has_stepped
    assert not weight._post_accumulate_grad_hooks


def test_no_step_inside_the_block_and_none_with_a_step_of_its_own():
    class Logging(fusestep.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer = fusestep.SGD([parameter(2)])
    for call in (optimizer.step, lambda: inside(optimizer, None)):
        with pytest.raises(RuntimeError, match="cannot be called inside"):
            inside(optimizer, call)
    with pytest.raises(ValueError, match=r"has a step\(\) of its own"):
        inside(Logging([parameter(2)]), None)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda model: model.zero_grad(), "dropped or replaced"),
        (lambda model: model.zero_grad(set_to_none=False), "has taken its gradient"),
        (lambda x: nn.utils.clip_grad_norm_(x.parameters(), 0.1), 'norm_scope="tensor"'),
        (lambda x: nn.utils.clip_grad_value_(x.parameters(), 0.1), 'norm_scope="tensor"'),
        (lambda model: model.layers[0].bias.grad.data.norm(), "grad_norm after"),
        (lambda model: model.layers[0].weight.sum(), "is read again"),
    ],
)
def test_no_code_in_the_block_misses_a_gradient_or_sees_half_a_step(use, cause):
    optimizer = fusestep.AdamW((model := Net()).parameters())
    with pytest.raises(RuntimeError, match=cause), optimizer.step_in_backward():  # noqa: PT012
        optimizer.zero_grad()
        model(0).backward()
        assert model.layers[0].weight.shape == model.layers[0].weight.grad.shape
        use(model)
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
    assert {type(x.grad) for x in model.parameters()} <= {torch.Tensor, type(None)}


@pytest.mark.parametrize("alias", [lambda x: x.data, torch.Tensor.detach, lambda x: x.data[:]])
def test_a_weight_that_backward_reads_through_an_alias_waits(alias):
    results = []
    for take in (separately, inside):
        torch.manual_seed(0)
        first, second = parameter(64, 64), parameter(64, 64)
        optimizer = fusestep.SGD([first, second], lr=0.1)
        take(optimizer, lambda: ((first @ alias(second)).sin() @ second).sum())  # noqa: B023
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_that_reads_an_updated_weight_is_refused(reentrant):
    first, second = parameter(64, 64), parameter(64, 64)
    hidden = checkpoint(lambda x: (x @ second.detach()).sin(), first, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match=r"parameter 1 .* is read again"):
        inside(fusestep.SGD([first, second]), (hidden @ second).sum)


def test_a_loss_scale_is_refused_whatever_the_collector_knows():
    optimizer, scaler = fusestep.SGD([param := parameter(3)]), torch.amp.GradScaler("cpu")
    gc.freeze()
    try:
        with pytest.raises(ValueError, match="GradScaler"):
            inside(optimizer, partial(lambda x: x, scaler.scale(param.sum())))
    finally:
        gc.unfreeze()


def test_a_compiled_function_traces_none_of_the_block():
    model, twin, graphs = nn.Linear(64, 64), nn.Linear(64, 64), []
    twin.load_state_dict(model.state_dict())
    optimizer, reference = (fusestep.AdamW(x.parameters()) for x in (model, twin))

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        with optimizer.step_in_backward():
            model(x).square().sum().backward()

    for _ in range(2):
        step(torch.ones(64))
        separately(reference, lambda: twin(torch.ones(64)).square().sum())
    assert snapshot(optimizer) == snapshot(reference)
    assert not [
        x for graph in graphs for x in graph.graph.nodes if "src/fusestep" in (x.stack_trace or "")
    ]


@pytest.mark.parametrize("options", [{"ema_decay": 0.5}, {}])
@pytest.mark.slow_interpreted
def test_averages_and_counts_of_parameters_without_a_gradient_go_on(options, device):
    def build(model):
        rest = [x for x in model.parameters() if x is not model.unused.weight]
        groups = [{"params": rest}, {"params": [model.unused.weight]}]
        return (fusestep.SGD if options else fusestep.SGDScheduleFree)(groups, 0.01, **options)

    for optimizer in both_ways(build, 2, device=device):
        assert [group.get("k", 2) for group in optimizer.param_groups] == [2, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
        lambda optimizer: optimizer.add_param_group({"params": [parameter(2)]}),
        lambda optimizer: optimizer.load_master_weights([torch.zeros(3)]),
    ],
)
def test_what_was_read_on_entry_cannot_change_inside_the_block(change):
    optimizer = fusestep.AdamW([parameter(3)])
    with pytest.raises(RuntimeError, match="inside step_in_backward"), optimizer.step_in_backward():
        change(optimizer)


def test_a_group_can_be_removed_between_blocks():
    kept, removed = parameter(2), parameter(2)
    optimizer = fusestep.AdamW([{"params": [kept]}, {"params": [removed]}])
    for step in range(4):
        del optimizer.param_groups[1 if step == 3 else 2 :]
        inside(optimizer, kept.sum)
    assert optimizer.state[kept]["step"] == 4


def test_a_fused_lookup_after_the_tables_own_update_is_a_second_gradient():
    wide, table = nn.Linear(1024, 8), nn.EmbeddingBag(10, 8, sparse=True)
    optimizer = fusestep.SGD([*wide.parameters(), table.weight])
    optimizer.fuse_lookups(table)
    hidden = wide(torch.ones(1, 1024)) + table(torch.tensor([[1, 2]]))
    loss = checkpoint(lambda x: x @ table.weight.T, hidden, use_reentrant=True).sum
    with pytest.raises(RuntimeError, match="parameter 2 got a second gradient"):
        inside(optimizer, loss)


def test_a_taken_gradients_data_cannot_be_replaced():
    param = torch.ones(3, requires_grad=True)
    with fusestep.SGD([param]).step_in_backward():
        param.sum().backward()
        with pytest.raises(RuntimeError, match="has taken its gradient"):
            param.grad.data = torch.zeros(3)
