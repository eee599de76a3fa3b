"""A user's rule needs no marker to be safe in int8, and no assignment to it is ignored."""

import pytest
import torch
from checkpoints.runs import parameters, train

import fusestep


class Yogi(fusestep.Optimizer):
    """The README's rule."""

    lr: float = 1e-2
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-3

    def update(self, p, g, step, m, v):
        beta1, beta2 = self.betas
        m.lerp_(g, 1 - beta1)
        v += (1 - beta2) * torch.sign(g * g - v) * g * g
        p -= self.lr * (1 - beta2**step).sqrt() / (1 - beta1**step) * m / (v.sqrt() + self.eps)


class Divides(fusestep.Optimizer):
    def update(self, p, g, size):
        size.lerp_(g.abs(), 0.05)
        p -= g / (size + 1e-8)


class Centered(fusestep.Optimizer):
    def update(self, p, g, mean, square):
        mean.lerp_(g, 0.05)
        square.lerp_(g * g, 0.05)
        p -= g * torch.rsqrt((square - mean * mean).clamp(min=0) + 1e-8)


def largest_update(rule, **options):
    generator, param = torch.Generator().manual_seed(0), torch.zeros(64, 64)
    sizes = (3 * torch.randn(64, 64, generator=generator)).exp()
    optimizer, largest = rule([param], **options), 0
    for _ in range(60):
        param.zero_().grad = sizes * torch.empty(64, 64).cauchy_(generator=generator)
        optimizer.step()
        largest = max(largest, param.abs().max().item())
    return largest


@pytest.mark.parametrize("rule", [Yogi, Divides, Centered])
def test_unmarked_int8_state_takes_no_wild_step_on_heavy_tails(rule):
    assert largest_update(rule, state_dtype=torch.int8) < 2 * largest_update(rule)


def test_a_state_under_a_root_has_a_key_of_its_own_and_two_that_cancel_stay_wide():
    def entry(rule):
        optimizer = train(rule(parameters(shapes=[(64, 64)]), state_dtype=torch.int8), [0])
        return optimizer.state_dict()["state"][0]

    assert entry(Yogi).keys() == {"step", "m", "m:signed_range", "v", "v:range"}
    assert entry(Centered)["mean"].dtype == entry(Centered)["square"].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(), (8, 64), (4096, 8), (8, 4096), (300, 17), (4097,)], ids=str)
def test_int8_never_takes_more_bytes_than_bfloat16(shape, dtype):
    def allocated(state_dtype):
        optimizer = fusestep.AdamW(parameters(dtype, [shape]), state_dtype=state_dtype)
        optimizer.load_state_dict(optimizer.state_dict())
        (entry,) = train(optimizer, [0]).state.values()
        return sum(x.nbytes for x in entry.values())

    assert allocated(torch.int8) <= allocated(torch.bfloat16)


def move(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.data, param.grad = torch.zeros(()), torch.ones(())
    optimizer.step()
    return -param.item()


def scalar():
    return [torch.zeros((), requires_grad=True)]


@pytest.fixture
def rule():
    class Scaled(fusestep.Optimizer):
        lr: float = 0.5
        GAIN = 1.0

        def direction(self, g):
            return self.GAIN * g

        def update(self, p, g):
            p -= self.lr * self.direction(g)

    return Scaled


def test_an_assignment_without_an_annotation_is_a_new_default(rule):
    mixin = type("Mixin", (), {"lr": 4})
    assert move(type("Child", (rule,), {"lr": 2.0})(scalar())) == 2
    assert move(type("Mixed", (mixin, rule), {})(scalar())) == 4
    with pytest.raises(ValueError, match="lr must be"):
        type("Child", (rule,), {"lr": -1})(scalar())


def test_a_default_assigned_on_the_class_reaches_later_optimizers(rule):
    child, pinned = type("Child", (rule,), {}), type("Pinned", (rule,), {"lr": 8.0})
    running = child(scalar())
    move(running)
    rule.lr = 2.0
    assert [move(x(scalar())) for x in (child, rule, pinned)] == [2, 2, 8]
    assert move(running) == 0.5


def test_a_shipped_default_can_be_assigned_and_put_back():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusestep.AdamW, "lr", 0.1)
        assert fusestep.AdamW(scalar()).defaults["lr"] == 0.1
    assert fusestep.AdamW(scalar()).defaults["lr"] == 1e-3


def doubled(self, p, g):
    p -= 2 * g


@pytest.mark.parametrize(
    ("name", "value"),
    [("GAIN", 4.0), ("direction", lambda _, g: 4 * g), ("update", doubled)],
)
@pytest.mark.parametrize("inherited", [False, True])
def test_what_a_rule_reads_is_followed_on_the_class_and_refused_on_one_optimizer(
    rule, inherited, name, value
):
    optimizer = (type("Child", (rule,), {}) if inherited else rule)(scalar())
    assert move(optimizer) == 0.5
    with pytest.raises(AttributeError, match=f"reads {name} from its class"):
        setattr(optimizer, name, value)
    setattr(rule, name, value)
    assert move(optimizer) == 2


def test_a_constant_is_not_set_through_a_group(rule):
    with pytest.raises(ValueError, match="reads the constant of its class"):
        rule([{"params": scalar(), "GAIN": 2.0}])
