"""Real optimisers on small models, with the mapping from their numbers to names that they themselves hold."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.register_buffer("mask", torch.ones(4, 4).tril())
        self.q, self.k = nn.Linear(width, width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)
        self.bn = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.bn(x + self.down(self.up(self.q(self.norm(x)) * self.k(x)).tanh()))


class Tiny(nn.Module):
    """With a tied head and buffers, some of them shaped as parameters are."""

    def __init__(self, layers=3, width=32, tokens=48):
        super().__init__()
        self.wte = nn.Embedding(tokens, width)
        self.h = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.lm_head = nn.Linear(width, tokens, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids):
        return self.lm_head(self.h(self.wte(ids)))


def by_rank(model):
    """nanoGPT's groups."""
    trained = [each for each in model.parameters() if each.requires_grad]
    return [{"params": [p for p in trained if p.ndim >= 2]}, {"params": [p for p in trained if p.ndim < 2]}]


def by_name(model):
    """minGPT's."""
    trained = sorted((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return [{"params": [p for _, p in trained if (p.ndim >= 2) == decays]} for decays in (True, False)]


def top_down(model):
    """A group for each module, last first, as for layer-wise learning rates."""
    modules = {}
    for name, each in model.named_parameters():
        modules.setdefault(name.rpartition(".")[0], []).append(each)
    return [{"params": own} for own in reversed(modules.values())]


def train(model, optimiser, steps=4):
    for _ in range(steps):
        optimiser.zero_grad()
        ids = torch.randint(48, (2, 64))
        nn.functional.cross_entropy(model(ids[0]), ids[1]).backward()
        optimiser.step()


def step_at_random(model, optimiser):
    for each in model.parameters():
        each.grad = torch.randn_like(each) if each.requires_grad else None
    optimiser.step()


def judge(checkpoint, model, optimiser):
    """How many parameters' state is named rightly, wrongly, and not at all."""
    names = {id(each): name for name, each in model.named_parameters()}
    members = [each for group in optimiser.param_groups for each in group["params"]]
    truth = {number: names[id(each)] for number, each in enumerate(members) if optimiser.state.get(each)}
    given = {}
    for name, stored in checkpoint.listing().stored_as.items():
        owner, _, rest = stored.name.rpartition("state.")
        number, _, key = rest.partition(".")
        given[int(number)] = name.removeprefix(f"{owner}state.").removesuffix(f".{key}")
    right = sum(truth[number] == name for number, name in given.items())
    return right, len(given) - right, len(truth) - len(given)
