"""`EmbeddingBags`, beside plain `nn.EmbeddingBag`s with the same weights."""

import copy
import pickle

import pytest
import torch
from oracle import DENSE_ONLY, EVERY_RULE, ROTATING, WITH_A_RATE, bits, snapshot
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep import EmbeddingBags

SHAPES = [(9, 5), (30, 200), (6, 1)]


def regular(samples=4, size=3, tables=3):
    return (torch.randint(6, (tables, samples, size)),)


def ragged(sizes=((2, 0, 3, 0), (0, 0, 0, 0), (0, 1, 40, 2))):
    ends = torch.tensor(sizes).flatten().cumsum(0)
    return torch.randint(6, (int(ends[-1]),)), nn.functional.pad(ends, (1, -1))


class Twins:
    def __init__(self, shapes=SHAPES, modes=("sum",) * 3, device="cpu", **options):
        self.plain = nn.ModuleList(
            nn.EmbeddingBag(*shape, mode=mode, **{"sparse": True} | options).to(device)
            for shape, mode in zip(shapes, modes, strict=False)
        )
        self.ours = EmbeddingBags.from_modules(copy.deepcopy(self.plain))

    def one_by_one(self, ids, offsets=None, scales=None):
        count, outputs = len(self.plain), []
        for i, bag in enumerate(self.plain):
            own, starts = i, None
            if offsets is not None:
                edges = [*offsets.view(count, -1)[:, 0].tolist(), len(ids)]
                own, starts = slice(*edges[i : i + 2]), offsets.view(count, -1)[i] - edges[i]
            outputs.append(bag(ids[own], starts, None if scales is None else scales[own]))
        return torch.cat(outputs, 1)

    def backward(self, *given, **tolerances):
        given = [x if x is None else x.to(self.plain[0].weight.device) for x in given]
        outputs = self.ours(*given), self.one_by_one(*given)
        assert_close(*outputs, **tolerances)
        grad = torch.randn_like(outputs[0])
        for output in outputs:
            output.backward(grad)

    def check_gradients(self, **tolerances):
        for ours, plain in zip(self.ours.weights, self.plain.parameters(), strict=True):
            assert (ours.grad is None) == (plain.grad is None)
            if ours.grad is not None:
                assert ours.grad.layout == plain.grad.layout
                assert_close(
                    *(x.grad.double().to_dense().to(x) for x in (ours, plain)), **tolerances
                )

    def train(self, make, steps=2):
        optimizers = [make(x.parameters()) for x in (self.ours, self.plain)]
        for _ in range(steps):
            self.backward(*regular(), rtol=1e-4, atol=1e-4)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(*(list(x.parameters()) for x in (self.ours, self.plain)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted", "mixed"])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("form", [regular, ragged])
@pytest.mark.slow_interpreted
def test_outputs_and_gradients(form, mode, padding, device):
    modes = {"weighted": ["sum"] * 3, "mixed": ["mean", "sum", "mean"]}.get(mode, [mode] * 3)
    twins = Twins(modes=modes, padding_idx=padding, device=device)
    for _ in range(2):
        ids, offsets = (*form(), None)[:2]
        twins.backward(ids, offsets, torch.randn(ids.shape) if mode == "weighted" else None)
    twins.check_gradients()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.sampled(2)
def test_every_width_is_summed_in_float32_and_rounded_once(dtype):
    tables = EmbeddingBags([(6, x) for x in (*range(1, 70), 127, 128, 129, 1000)], dtype=dtype)
    tables.weights[9].data[:2, 0] = torch.tensor([torch.nan, torch.inf])
    (ids,), wide = regular(5, 7, len(tables.weights)), torch.promote_types(dtype, torch.float32)
    pairs = zip(tables.weights, ids, strict=True)
    expected = torch.cat([sum(w.to(wide)[its].unbind(1)) for w, its in pairs], 1).to(dtype)
    assert_close(tables(ids), expected, rtol=0, atol=0, equal_nan=True)


def test_bfloat16_with_weights_of_any_float():
    twins, (ids, offsets) = Twins(dtype=torch.bfloat16), ragged()
    scales = torch.rand(len(ids)).bfloat16()
    twins.backward(ids, offsets, scales, rtol=0.02, atol=0.05)
    twins.check_gradients(rtol=0.02, atol=0.05)
    assert bits(twins.ours(ids, offsets, scales.float())) == bits(twins.ours(ids, offsets, scales))


def test_many_samples_have_the_same_bits_on_any_threads():
    tables, (ids,) = EmbeddingBags([(6, 64)] * 3, "mean"), regular(1300)
    results, threads = set(), torch.get_num_threads()
    for count in (3, threads):
        torch.set_num_threads(count)
        results.add(bits(output := tables(ids)))
    assert len(results) == 1
    assert_close(
        output, torch.cat([w[x].mean(1) for w, x in zip(tables.weights, ids, strict=True)], 1)
    )


@pytest.mark.parametrize("name", [x for x in EVERY_RULE if x not in ROTATING])
@pytest.mark.sampled(20)
def test_every_rule(name):
    twins = Twins(sparse=name not in DENSE_ONLY)
    twins.train(lambda params: EVERY_RULE[name](params, **WITH_A_RATE.get(name, {})))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam", "AdamW"])
def test_another_librarys_optimizer(name):
    Twins(sparse=name != "AdamW").train(lambda x: getattr(torch.optim, name)(x, lr=0.1))


def test_one_node_for_all_and_no_row_for_each_id():
    tables = EmbeddingBags(SHAPES)
    output = tables(*regular())
    assert [x.variable for x, _ in output.grad_fn.next_functions] == list(tables.weights)
    output.relu_().sum().backward()
    assert all(x.grad.parts for x in tables.weights)


def test_it_starts_as_plain_bags_do_and_copies_are_their_own():
    plain = [nn.EmbeddingBag(*x, padding_idx=-1).weight for x in SHAPES]
    torch.manual_seed(0)
    tables, (ids,) = EmbeddingBags(torch.tensor(SHAPES), padding_idx=-1), regular()
    assert_close(list(tables.weights), plain, rtol=0, atol=0)
    assert list(tables.weights[1:]) == list(tables.weights)[1:]
    assert list(tables.state_dict()) == ["weights.0", "weights.1", "weights.2"]
    tables(ids).sum().backward()
    for other in (copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))):
        assert bits(other(ids)) == bits(tables(ids))


def test_it_adopts_the_weights_themselves_tied_and_frozen_ones_too():
    twins = Twins([(9, 4)] * 3)
    twins.plain[2].weight = twins.plain[0].weight
    twins.plain[1].requires_grad_(False)
    bags = copy.deepcopy(twins.plain)
    twins.ours = EmbeddingBags.from_modules(nn.ModuleDict(zip("abc", bags, strict=True)))
    assert all(x is y.weight for x, y in zip(twins.ours.weights, bags, strict=True))
    twins.train(fusestep.RowwiseAdagrad)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding", [None, 2])
def test_maxima(sparse, padding):
    twins = Twins(modes=["max"] * 3, sparse=False, padding_idx=padding)
    twins.ours.poolings = [x._replace(sparse=sparse) for x in twins.ours.poolings]
    twins.backward(*(given := ragged()))
    assert_close(
        [x.grad.to_dense() for x in twins.ours.weights], [x.weight.grad for x in twins.plain]
    )
    with torch.no_grad():
        assert_close(twins.ours(*given), twins.one_by_one(*given))


@pytest.mark.parametrize("change", [lambda x: x.double(), lambda x: x.t().contiguous().t()])
def test_a_table_that_the_kernel_cannot_take(change):
    twins = Twins()
    for weight in (twins.ours.weights[1], twins.plain[1].weight):
        weight.data = change(weight.data)
    twins.backward(*ragged(), rtol=1e-5, atol=1e-5)
    twins.check_gradients()


def test_learned_weights_of_ids_and_second_derivatives():
    twins, (ids,) = Twins(), regular()
    scales, factor = torch.randn(ids.shape, requires_grad=True), torch.ones((), requires_grad=True)
    results = []
    for look_up in (twins.ours, twins.one_by_one):
        loss = look_up(ids, None, scales).sin().sum()
        results.append(torch.autograd.grad(loss, scales, retain_graph=True))
        loss.backward()
    assert_close(*results)
    twins.check_gradients()
    loss = (twins.ours(ids) * factor).sum()
    (grad,) = torch.autograd.grad(loss, twins.ours.weights[0], create_graph=True)
    assert torch.autograd.grad(torch.sparse.sum(grad), factor)[0] == ids[0].numel() * 5


def test_forms_of_the_same_bags():
    tables, (ids,) = EmbeddingBags(SHAPES), regular()
    offsets, expected = torch.arange(13) * 3, bits(tables(ids))
    strided = ids.transpose(0, 1).contiguous().transpose(0, 1)
    for given in (
        [ids.int()],
        [strided],
        [ids.flatten().short(), offsets.int()],
        [ids.flatten(), offsets[:-1]],
    ):
        assert bits(tables(*given)) == expected
    for ones in (torch.ones(1).expand(36), torch.ones(72)[::2]):
        assert bits(tables(ids.flatten(), offsets, ones)) == expected
    for has_last in (False, True):
        single = EmbeddingBags(SHAPES[:1], include_last_offset=has_last)
        assert single(ids.flatten(), offsets).shape == (13 - has_last, 5)


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_no_samples_and_no_ids(mode, backend):
    tables, none = EmbeddingBags(SHAPES, mode), torch.zeros(0, dtype=torch.long)
    optimizer, before = fusestep.Adagrad(tables.parameters()), bits(tables.weights[0])
    cases = {0: [regular(0), (none, none)], 2: [regular(2, 0), (none, none.new_zeros(7))]}
    for samples, given in ((x, y) for x in cases for y in cases[x]):
        with fusestep.backend(backend):
            output = tables(*given)
        assert torch.equal(output, torch.zeros(samples, 206))
        output.sum().backward()
        optimizer.step()
    assert bits(tables.weights[0]) == before


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("id", [-1, 30, 2**62, -(2**63)])
def test_an_id_out_of_range_names_its_table_and_writes_nothing(id, backend):
    tables, (ids,) = EmbeddingBags(SHAPES), regular()
    optimizer, ids[1, 3, 2] = fusestep.Adagrad(tables.parameters()), id
    before = snapshot(optimizer)
    for given in ([ids], [ids.flatten(), torch.arange(12) * 3]):
        message = f"EmbeddingBags looks up the id {id}, out of range for table 1 of 30 rows"
        with fusestep.backend(backend), pytest.raises(IndexError, match=message):
            tables(*given)
    optimizer.step()
    assert snapshot(optimizer) == before


IDS = torch.tensor([1, 2, 3, 4])


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ([[[[1]]] * 3], "not a dense tensor, but a list"),
        ([torch.zeros(3, 2, 2)], "needs integers"),
        ([IDS.view(2, 2)], r"takes the shape \(3, batch, bag\)"),
        ([IDS.view(2, 2, 1)], r"takes the shape \(3, batch, bag\)"),
        ([IDS], "without offsets"),
        ([IDS, torch.tensor([0, 1])], "one for each sample of each of its 3 tables"),
        ([IDS, torch.tensor([0, 2, 0, 2, 0, 2])], "do not rise"),
        ([IDS, torch.tensor([1, 2, 3])], "do not rise"),
        ([IDS, torch.tensor([0, 2, 5])], "do not rise"),
        ([IDS, torch.tensor([0, 1, 2, 3])], "do not rise"),
        ([IDS, IDS[:0]], "do not rise"),
        ([IDS, torch.tensor([0, 1, 2]), torch.ones(3)], "per_sample_weights of shape"),
        ([IDS.to("meta"), IDS[:3]], "ids on meta"),
    ],
)
def test_bad_bags_are_refused(given, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        EmbeddingBags(SHAPES)(*given)


def test_bad_tables_are_refused():
    class Doubled(nn.EmbeddingBag):
        def forward(self, ids):
            return 2 * super().forward(ids)

    for shapes in ([], (10, 4), [(10, 4.0)], [(10, 0)], [nn.EmbeddingBag(2, 2)]):
        with pytest.raises(ValueError, match=r"\(rows, width\)"):
            EmbeddingBags(shapes)
    with pytest.raises(ValueError, match="padding_idx=7 is out of range for table 2"):
        EmbeddingBags(SHAPES, padding_idx=7)
    with pytest.raises(ValueError, match='need mode="sum"'):
        EmbeddingBags(SHAPES, "mean")(*regular(), None, torch.ones(3, 4, 3))
    hooked = nn.EmbeddingBag(2, 2)
    hooked.register_forward_hook(print)
    for bag in (nn.Embedding(2, 2), nn.EmbeddingBag(2, 2, max_norm=1), Doubled(2, 2), hooked):
        with pytest.raises((TypeError, ValueError), match="table 1"):
            EmbeddingBags.from_modules([nn.EmbeddingBag(2, 2), bag])
    tables = EmbeddingBags(SHAPES)
    tables.weights[2].untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="table 2: its storage has 4 bytes"):
        tables(*regular())


def test_memory_is_used_again_but_never_while_anything_has_it():
    twins, kept = Twins(), []
    for _ in range(4):
        ids, grad = regular(400, 20)[0], torch.randn(400, 206)
        twins.one_by_one(ids.clone()).backward(grad)
        (output := twins.ours(ids)).backward(grad)
        kept.append((output.detach()[7].numpy(), output[7].tolist()))
        ids.zero_(), grad.zero_()
        del output
    assert all(row.tolist() == values for row, values in kept)
    twins.check_gradients(rtol=1e-4, atol=1e-2)
    address = twins.ours(ids).data_ptr()
    assert torch.empty(400, 206).data_ptr() != address == twins.ours(ids).data_ptr()


def test_rows_come_and_go():
    tables, (ids,) = EmbeddingBags(SHAPES), regular()
    optimizer, stale = fusestep.Adagrad(tables.parameters()), tables(ids)
    optimizer.select_rows(tables.weights[2], slice(None), torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="select_rows"):
        stale.sum().backward()
    ids[2] = 7
    assert tables(ids)[:, -1].tolist() == [3] * 4


@pytest.mark.parametrize(
    "way",
    ["checkpoint", "in backward", "functional", pytest.param("compiled", marks=pytest.mark.slow)],
)
def test_within_other_machinery(way):
    twins, (ids,) = Twins(), regular()
    optimizer, reference = (fusestep.SGD(x.parameters(), 0.1) for x in (twins.ours, twins.plain))
    twins.one_by_one(ids).sin().sum().backward()
    reference.step()
    if way == "in backward":
        with optimizer.step_in_backward():
            twins.ours(ids).sin().sum().backward()
    else:
        own = {name: x * 1 for name, x in twins.ours.named_parameters()}
        run = {
            "checkpoint": lambda x: checkpoint(twins.ours, x, use_reentrant=False),
            "functional": lambda x: torch.func.functional_call(twins.ours, own, x),
            "compiled": lambda x: torch.compile(twins.ours, backend="eager")(x),
        }
        run[way](ids).sin().sum().backward()
        optimizer.step()
    assert_close(list(twins.ours.weights), list(twins.plain.parameters()))


def test_the_recipe_takes_its_tables_for_embeddings():
    model = nn.Sequential(EmbeddingBags([(40, 8)] * 2), *(nn.Linear(16, 16) for _ in range(3)))
    optimizer, before = fusestep.MuonAdamW(model), model[0].weights[1].detach().clone()
    model(torch.full((2, 1, 1), 5)).sum().backward()
    optimizer.step()
    assert (model[0].weights[1] != before).any(1).nonzero().tolist() == [[5]]
