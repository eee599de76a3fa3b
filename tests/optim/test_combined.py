"""Several rules in one optimizer give what they give apart, with one norm and one skip."""

import copy
import pickle

import pytest
import torch
from checkpoints.runs import parameters, params_of, through_file, train
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import fusestep
from fusestep import SGD, Adam, AdamW, Combined, GlobalYellowFin, RowwiseAdagrad

EXACT = {"rtol": 0, "atol": 0}


def parts_of(*rules, **options):
    """Each rule has two parameters of its own."""
    params = parameters(shapes=[(3, 5), (7,)] * len(rules), **options)
    return [rule(params[2 * i : 2 * i + 2]) for i, rule in enumerate(rules)]


class Apart:
    """The same parts, stepped one after the other."""

    def __init__(self, *parts):
        self.parts, self.param_groups = parts, [x for part in parts for x in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()


def assert_go_on_alike(first, second, steps=range(3, 6)):
    assert_close(*(params_of(train(x, steps)) for x in (first, second)), **EXACT)


@pytest.mark.parametrize(
    "rules",
    [
        (AdamW, SGD),
        (fusestep.Lamb, RowwiseAdagrad, fusestep.Lion),
        (GlobalYellowFin, GlobalYellowFin, AdamW),
    ],
    ids=["plain", "reductions", "totals and shared state"],
)
def test_each_part_steps_as_it_does_alone(rules, fast_device):
    together, apart = (x(*parts_of(*rules, device=fast_device)) for x in (Combined, Apart))
    assert_go_on_alike(together, apart, range(5))


def test_parts_bring_their_state():
    rules = (GlobalYellowFin, GlobalYellowFin, AdamW)
    begun, apart = (train(Apart(*parts_of(*rules)), range(3)) for _ in range(2))
    together = Combined(*begun.parts)
    assert_go_on_alike(together, apart)
    assert together.state_spec().bytes == sum(x.state_spec().bytes for x in apart.parts)


def recommender(sparse, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(9, 4, sparse=sparse), nn.Linear(4, 2)).to(device)


def loss_of(model, step):
    ids = torch.tensor([[step, 3, 3], [8, 0, step]], device=model[1].weight.device)
    return model(ids).square().sum()


def test_one_norm_spans_sparse_and_dense_parts(device):
    model, twin = recommender(True, device), recommender(False, device)
    ours = Combined(
        fusestep.Adagrad(model[0].parameters()), AdamW(model[1].parameters()), max_grad_norm=0.1
    )
    theirs = Apart(
        torch.optim.Adagrad(twin[0].parameters()), torch.optim.AdamW(twin[1].parameters())
    )
    for step in range(2):
        for one in (model, twin):
            one.zero_grad()
            loss_of(one, step).backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        ours.step()
        theirs.step()
        assert_close(ours.grad_norm.float(), norm)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("given_to", ["Combined", "a part"])
def test_an_inf_in_one_part_skips_them_all(given_to, fast_device):
    first, second = parameters(shapes=[(3,), (4,)], device=fast_device)
    parts = SGD([first], skip_nonfinite=given_to == "a part"), AdamW([second])
    optimizer = train(Combined(*parts, skip_nonfinite=given_to == "Combined"), [0])
    before = copy.deepcopy((first, second, optimizer.state[second]))
    second.grad[0] = torch.inf
    optimizer.step()
    assert_close((first, second, optimizer.state[second]), before, **EXACT)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}], ids=str)
def test_grad_scaler_unscales_and_skips_for_all_parts(options):
    def run(scaler, steps):
        model = recommender(sparse=True)
        optimizer = Combined(
            RowwiseAdagrad(model[0].parameters()), AdamW(model[1].parameters()), **options
        )
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if step == 1:
                model[1].bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict()

    scaler = torch.amp.GradScaler("cpu")
    assert_close(run(scaler, [0, 1, 2]), run(torch.amp.GradScaler("cpu", enabled=False), [0, 2]))
    assert scaler.get_scale() == 2**15


SCHEDULERS = {
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 5),
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda step: 1 / (1 + step)),
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.1, total_steps=6),
    "cyclic": lambda x: lr_scheduler.CyclicLR(x, 0.01, 0.1, step_size_up=2),
}


@pytest.mark.parametrize("attach", SCHEDULERS.values(), ids=SCHEDULERS)
def test_one_scheduler_drives_every_part(attach):
    together, apart = (x(*parts_of(AdamW, fusestep.AdEMAMix)) for x in (Combined, Apart))
    schedulers = [attach(x) for x in (together, *apart.parts)]
    for step in range(4):
        assert_go_on_alike(together, apart, [step])
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize(
    "through", [lambda x: x, copy.deepcopy, Combined], ids=["", "copy", "nest"]
)
@pytest.mark.parametrize("name", ["one cycle", "cyclic"])
def test_each_parts_momentum_is_cycled_under_its_own_name(name, through):
    parts, apart = (parts_of(AdamW, SGD, fusestep.AdEMAMix) for _ in range(2))
    together = through(Combined(*parts))
    together.add_param_group({"params": parameters(shapes=[(2,)])}, part=2)
    apart[2].add_param_group({"params": parameters(shapes=[(2,)])})
    schedulers, apart = [SCHEDULERS[name](x) for x in (together, *apart)], Apart(*apart)
    for step in range(4):
        assert_go_on_alike(together, apart, [step])
        together.load_state_dict(through_file(together.state_dict()))
        for scheduler in schedulers:
            scheduler.step()
    for ours, theirs in zip(together.param_groups, apart.param_groups, strict=True):
        assert [ours.get(x) for x in ("betas", "momentum")] == [
            theirs.get(x) for x in ("betas", "momentum")
        ]


def test_a_users_loop_over_momentum_leaves_betas_alone():
    optimizer = Combined(*parts_of(AdamW, SGD))
    for group in optimizer.param_groups:
        group["momentum"] = 0.5
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)


def test_momentum_is_cycled_only_where_every_part_has_it():
    optimizer = Combined(*parts_of(AdamW, RowwiseAdagrad, SGD))
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)


def clipped_trio():
    return Combined(*parts_of(GlobalYellowFin, GlobalYellowFin, AdamW), max_grad_norm=1)


def reloaded(optimizer):
    successor = clipped_trio()
    successor.load_master_weights(optimizer.master_weights())
    successor.load_state_dict(through_file(optimizer.state_dict()))
    return successor


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "copied",
    [reloaded, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["checkpoint", "deepcopy", "pickle"],
)
def test_a_copy_goes_on_with_the_same_bits(copied, steps):
    optimizer = train(clipped_trio(), range(steps))
    successor = copied(optimizer)
    for one in (optimizer, successor):
        one.add_param_group({"params": parameters(shapes=[(2,)])}, part=2)
    assert_go_on_alike(optimizer, successor)


def test_a_checkpoint_of_other_parts_is_refused():
    saved = train(Combined(*parts_of(AdamW, fusestep.Lion)), [0]).state_dict()
    with pytest.raises(ValueError, match=r"Combined cannot .* another optimizer, AdamW, wrote"):
        Combined(*parts_of(fusestep.Lion, AdamW)).load_state_dict(saved)
    two = train(Combined(*parts_of(GlobalYellowFin, GlobalYellowFin)), range(3))
    with pytest.raises(ValueError, match="another part of a Combined, with shared state"):
        GlobalYellowFin(copy.deepcopy(two.param_groups)).load_state_dict(two.state_dict())


def test_without_strict_a_parameter_that_changed_its_rule_starts_afresh():
    a, b, c = zip("abc", parameters(), strict=True)
    before = train(Combined(AdamW([a, b], lr=0.5), fusestep.Lion([c])), range(2))
    after = Combined(fusestep.Lion([c, b]), AdamW([a]))
    assert list(after.load_state_dict(before.state_dict(), strict=False)) == ["b"]
    assert_close(*([x.state[a[1]], x.state[c[1]]] for x in (after, before)), **EXACT)
    assert (after.state[b[1]], after.param_groups[1]["lr"]) == ({}, 0.5)


def test_without_strict_equal_names_in_two_parts_keep_their_own_state():
    a, b, new = parameters(shapes=[(3,)] * 3)
    before = train(Combined(Adam([("weight", a)]), Adam([("weight", b)])), range(2))
    after = Combined(Adam([("gain", new), ("weight", a)]), Adam([("weight", b)]))
    assert list(after.load_state_dict(before.state_dict(), strict=False)) == ["gain"]
    assert_close(*([x.state[a], x.state[b]] for x in (after, before)), **EXACT)


@pytest.mark.parametrize(
    "through", [lambda x: x, copy.deepcopy, Combined], ids=["", "copy", "nest"]
)
def test_options_go_to_the_groups_that_did_not_set_their_own(through):
    a, b, c, d, e = parameters(shapes=[(2,)] * 5)
    groups = [{"params": [a]}, {"params": [b], "max_grad_norm": None}, {"params": [c]}]
    parts = SGD(groups), AdamW([d], max_grad_norm=None)
    groups[2]["max_grad_norm"] = 3
    optimizer = Combined(*map(through, parts), max_grad_norm=1, decoupled_decay=0.5)
    optimizer.add_param_group({"params": [e]}, part=0)
    assert [x["max_grad_norm"] for x in optimizer.param_groups] == [1, None, 3, None, 1]
    assert {x["decoupled_decay"] for x in optimizer.param_groups} == {0.5}


def test_a_nested_one_equals_the_flat_one():
    rules = (GlobalYellowFin, SGD, GlobalYellowFin)
    flat, (first, second, third) = Combined(*parts_of(*rules)), parts_of(*rules)
    nested = Combined(first, Combined(second, third))
    nested.add_param_group({"params": parameters(shapes=[(2,)])}, part=second)
    flat.add_param_group({"params": parameters(shapes=[(2,)])}, part=-2)
    assert_go_on_alike(flat, nested)
    nested.load_state_dict(flat.state_dict())
    assert_go_on_alike(flat, nested)


def test_an_added_group_follows_its_part():
    together, apart = parts_of(AdamW, GlobalYellowFin), parts_of(AdamW, GlobalYellowFin)
    optimizer = train(Combined(*together), range(2))
    train(Apart(*apart), range(2))
    optimizer.add_param_group({"params": parameters(shapes=[(2,)])}, part=together[1])
    apart[1].add_param_group({"params": parameters(shapes=[(2,)])})
    assert_go_on_alike(optimizer, Apart(*apart))


@pytest.mark.parametrize("part", [None, 2, -3, "AdamW", SGD(parameters())], ids=type)
def test_an_added_group_needs_one_of_the_parts(part):
    optimizer = Combined(*parts_of(AdamW, SGD))
    with pytest.raises(ValueError, match="needs part="):
        optimizer.add_param_group({"params": parameters()}, part=part)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": params_of(optimizer)[:1]}, part=1)
    assert len(optimizer.param_groups) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.step(),
        lambda x: x.state_dict(),
        lambda x: x.load_state_dict(SGD(parameters()).state_dict()),
        lambda x: x.add_param_group({"params": parameters()}),
    ],
    ids=["step", "save", "load", "add a group"],
)
def test_a_part_is_no_longer_used_alone(use):
    parts = parts_of(AdamW, SGD)
    Combined(*parts)
    with pytest.raises(RuntimeError, match="this SGD is part of a Combined"):
        use(parts[1])


def after(action):
    def make():
        action(part := SGD(parameters()))
        return part

    return make


class OwnStep(SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.optim.SGD(parameters()), "is not one of fusestep's"),
        (after(Combined), "already belongs to a Combined"),
        (after(lambda x: lr_scheduler.StepLR(x, 1)), "has a scheduler attached"),
        (after(lambda x: fusestep.Scheduler(x, lr=lambda _: 0.1)), "has a scheduler attached"),
        (after(lambda x: x.register_step_pre_hook(print)), "has hooks"),
        (lambda: OwnStep(parameters()), r"has a step\(\) of its own"),
    ],
)
def test_a_part_that_cannot_be_taken_over_is_refused(make, cause):
    first = AdamW(parameters())
    with pytest.raises((TypeError, ValueError), match=rf"Combined: part 1 \(\w+\) {cause}"):
        Combined(first, make())
    train(first, [0])


def test_a_parameter_in_two_parts_is_named():
    a, b, c = zip("abc", parameters(), strict=True)
    with pytest.raises(ValueError, match=r"'b' of part 1 \(SGD\) is also parameter 'b' of part 0"):
        Combined(AdamW([a, b]), SGD([c, b]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr": 0.1}, "Combined has no argument 'lr'"),
        ({"max_grad_nrom": 1}, "did you mean max_grad_norm"),
        ({"max_grad_norm": -1}, "Combined: max_grad_norm must be"),
        ({"lazy": True}, "Lamb: lazy=True cannot go"),
    ],
    ids=str,
)
def test_a_bad_option_leaves_the_parts_as_they_were(options, cause):
    parts, untouched = (parts_of(AdamW, fusestep.Lamb) for _ in range(2))
    with pytest.raises((TypeError, ValueError), match=cause):
        Combined(*parts, **options)
    for part, twin in zip(parts, untouched, strict=True):
        assert part.state_dict()["param_groups"] == twin.state_dict()["param_groups"]
    assert_go_on_alike(Apart(*parts), Apart(*untouched))


def test_there_must_be_a_part():
    with pytest.raises(TypeError, match="at least one optimizer"):
        Combined()


def test_a_refused_group_keeps_none_of_the_parts_defaults():
    matrix, vector = parameters(shapes=[(3, 5), (7,)])
    combined = Combined(fusestep.Muon([matrix], lr=0.02), AdamW([vector], lr=1e-4))
    group = {"params": parameters(shapes=[(2,)])}
    with pytest.raises(ValueError, match="needs a real matrix"):
        combined.add_param_group(group, part=0)
    combined.add_param_group(group, part=1)
    assert (len(combined.param_groups), group["lr"], group["eps"]) == (3, 1e-4, 1e-8)


def test_a_group_that_names_no_rule_is_refused():
    combined = Combined(*parts_of(Adam, Adam))
    combined.param_groups.append({**combined.defaults, "params": parameters()})
    with pytest.raises(ValueError, match="a group lacks 'fusestep:part'"):
        train(combined, [0])
