"""Models as people write them. Each says which of its weights are the output layers'."""

import torch
from torch import nn
from torch.nn import Linear
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def mlp(*widths):
    layers = [x for pair in zip(widths, widths[1:]) for x in (Linear(*pair), nn.Tanh())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


class Numbered(nn.Module):
    outputs = "fc3"

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)
        self.fc1, self.fc2, self.fc3 = Linear(36, 8), Linear(8, 8), Linear(8, 3)

    def forward(self, x):
        x = self.conv2(F.relu(self.conv1(x))).view(x.size(0), -1)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


class ActorCritic(nn.Module):
    """Without a `forward`, and with as many actions as observations."""

    outputs = "critic.4 actor.4"

    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(4, 8, 8, 4), mlp(4, 8, 8, 2)

    def act(self, x):
        return torch.distributions.Categorical(logits=self.actor(x)).sample(), self.critic(x)


class ActorUnderCritic(ActorCritic):
    def forward(self, x):
        return self.critic(self.actor(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = Linear(8, 24), Linear(8, 8)
        self.gate, self.up, self.down = Linear(8, 12), Linear(8, 12), Linear(12, 8)

    def forward(self, x):
        x = x + self.mix(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))
        x += self.down(self.gate(x).sigmoid() * self.up(x))
        return x


class Backbone(nn.Module):
    outputs = ""

    def __init__(self, depth=2):
        super().__init__()
        self.tokens = nn.Embedding(20, 8)
        self.layers = nn.ModuleDict({str(i): Block() for i in range(depth)})

    def forward(self, ids):
        h = self.tokens(ids)
        for layer in self.layers.values():
            h = checkpoint(layer.__call__, h, use_reentrant=False)
        return h


class OneBlock(Backbone):
    def __init__(self):
        super().__init__(depth=1)


class ValueHead(Backbone):
    outputs = "output value_head"

    def __init__(self):
        super().__init__()
        self.output, self.value_head = Linear(8, 20), Linear(8, 2)

    def forward(self, ids):
        h = super().forward(ids)
        return {"logits": self.output(h), "value": self.value_head(h)}


class FirstIsLast(nn.Module):
    outputs = "z"

    def __init__(self):
        super().__init__()
        self.z, self.a, self.b = Linear(8, 3), Linear(4, 8), Linear(8, 8)

    def forward(self, x):
        return self.z(self.b(self.a(x)))


class Dueling(nn.Module):
    """Its first output is as wide as its trunk."""

    outputs = "a v"

    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.v = mlp(4, 8, 8), Linear(8, 8), Linear(8, 2)

    def forward(self, x):
        a = self.a(x := self.trunk(x))
        return self.v(x).sum(-1, keepdim=True) + a - a.mean()


class Tasks(nn.Module):
    outputs = "tops.0.2 tops.1.2"

    def __init__(self):
        super().__init__()
        self.trunk, self.tops = Linear(4, 8), nn.ModuleList([mlp(8, 8, 3), mlp(8, 8, 3)])

    def forward(self, x, task):
        return self.tops[task](self.trunk(x))


class Indexed(nn.Module):
    outputs = "layers.2"

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for i in range(len(self.layers) - 1):
            x = self.layers[i](x).relu()
        return self.layers[-1](x)


class Variational(nn.Module):
    outputs = "fc4"

    def __init__(self):
        super().__init__()
        self.fc1, self.fc21, self.fc22 = Linear(9, 8), Linear(8, 2), Linear(8, 2)
        self.fc3, self.fc4 = Linear(2, 8), Linear(8, 9)

    def encode(self, x):
        h = self.fc1(x)
        return self.fc21(h), self.fc22(h)

    def forward(self, x):
        mean, spread = self.encode(x)
        z = mean + torch.randn_like(spread) * spread.exp()
        return F.mse_loss(self.fc4(self.fc3(z)), x) + mean.square().sum()


class UNet(nn.Module):
    outputs = "final"

    def __init__(self):
        super().__init__()
        self.downs = nn.ModuleList([nn.Conv2d(3, 4, 1), nn.Conv2d(4, 6, 1)])
        self.final = nn.Conv2d(5, 3, 1)
        self.up0, self.up1 = nn.Conv2d(12, 7, 1), nn.Conv2d(11, 5, 1)

    def forward(self, image):
        x, skips = image, []
        for down in self.downs:
            skips.append(x := down(x))
        for i, skip in enumerate(reversed(skips)):
            x = getattr(self, f"up{i}")(torch.cat([x, skip], 1))
        return image + self.final(x)


class Pyramid(nn.Module):
    """It is given a list."""

    outputs = "top"

    def __init__(self):
        super().__init__()
        self.levels, self.top = nn.ModuleList([Linear(4, 8), Linear(6, 8)]), Linear(8, 3)

    def forward(self, features):
        scaled = [x / 2 for x in features]
        return self.top(sum(self.levels[i](x) for i, x in enumerate(scaled)))


class FedBack(nn.Module):
    outputs = "predict"

    def __init__(self):
        super().__init__()
        self.cell, self.predict, self.steps = nn.GRUCell(3, 8), Linear(8, 3), 5

    def forward(self, x, h=None):
        for _ in range(self.steps):
            h = self.cell(x, h)
            x = self.predict(h)
        return x


class Adversaries(nn.Module):
    outputs = "g.2 d.2"

    def __init__(self):
        super().__init__()
        self.g, self.d = mlp(2, 8, 6), mlp(6, 8, 2)

    def forward(self, z):
        return self.g(z)

    def training_step(self, z):
        return self.d(self(z)).mean()


class TwoResults(nn.Module):
    """A later layer reads one of an inner module's results, and not the other."""

    outputs = "inner.words judge"

    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.words = Linear(4, 8), Linear(8, 9)

        def forward(self, x):
            return self.words(h := self.body(x)), h

    def __init__(self):
        super().__init__()
        self.inner, self.judge = self.Inner(), Linear(8, 2)

    def forward(self, x):
        words, h = self.inner(x)
        return words, self.judge(h)


class Bare(nn.Module):
    outputs = "w2"

    def __init__(self):
        super().__init__()
        self.w2, self.w1 = nn.Parameter(torch.ones(8, 3)), nn.Parameter(torch.ones(8, 4))

    def forward(self, x):
        return F.linear(x, self.w1).relu() @ self.w2.to(x.dtype)
