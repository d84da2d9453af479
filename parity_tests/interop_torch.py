"""The torch half of the interop tests. Ranks import it, so it must not import JAX."""

import torch
import torch.nn.functional as F
from torch import nn

import muon_torch
from muon_torch import interop
from tests.torch_twin.layouts import fsdp
from tests.torch_twin.trial import Shards

VOCABULARY, WIDTH, HEADS, DEPTH = 32, 16, 2, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y)[0]
        return x + self.down(self.up(x).tanh())


class Transformer(nn.Module):
    rules = (("*.in_proj_weight", muon_torch.Matrix(split=3)),)

    def __init__(self):
        super().__init__()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.lm_head.weight = self.embed.weight
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))

    def forward(self, tokens):
        return self.lm_head(self.blocks(self.embed(tokens)))


class ConvNet(nn.Module):
    rules = ()

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(3, 3, 3), nn.Conv2d(3, 8, (2, 3))])
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, images):
        x = images.movedim(-1, 1)
        for conv in self.convs:
            x = F.tanh(conv(x))
        return self.head(self.hidden(x.mean((2, 3))).tanh())


def run(kind, options, grads, rates, stop, *, weights=None, load=None, save=None, sharded=False):
    """Replays the steps up to `stop`, from `weights` or a file. Returns weights and momentum."""
    model = kind()
    for name, param in model.named_parameters() if weights else ():
        param.data = torch.tensor(weights[name]).contiguous()
    shards = Shards(model, fsdp if sharded else None)
    if sharded:
        fsdp(model)
    params = dict(model.named_parameters())
    optimizer = muon_torch.Muon(model, rules=dict(kind.rules), **options)
    for step in range(interop.load(load, optimizer) if load else 0, stop):
        for name, param in params.items():
            param.grad = shards.cut(name, torch.tensor(grads[step][name]), param)
        for group in optimizer.param_groups:
            group["lr"] = float(rates[step])
        optimizer.step()
    if save:
        interop.save(save, optimizer)
    states = {name: optimizer.state[param] for name, param in params.items()}
    momentum = {n: s["momentum_buffer"] for n, s in states.items() if "momentum_buffer" in s}
    return shards.join(params), shards.join(momentum)
