import torch
import torch_geometric.nn  # noqa: F401  It must find no torch_sparse.

from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

with without("torch_sparse", init_of="torch_geometric_temporal"):
    from torch_geometric_temporal.nn import attention, recurrent

NODES = 20
RING = torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)])
EDGES = torch.cat([RING, RING.flip(0)], 1)


class Forecaster(torch.nn.Module):
    """The library's examples put each recurrent layer before a linear one."""

    def __init__(self, cell, horizon=1):
        super().__init__()
        self.recurrent, self.linear = cell, torch.nn.Linear(32, horizon)

    def forward(self, snapshots):
        state = ()
        for x in snapshots:
            state = self.recurrent(x, EDGES, torch.ones(2 * NODES), *state)
            state = state if isinstance(state, tuple) else (state,)
        return self.linear(state[0].relu())


@specimen
def dcrnn():
    return Torch(Forecaster(recurrent.DCRNN(4, 32, K=2)), torch.randn(2, NODES, 4))


@specimen
def gconv_lstm():
    return Torch(Forecaster(recurrent.GConvLSTM(4, 32, K=2)), torch.randn(2, NODES, 4))


@specimen
def a3tgcn():
    model = Forecaster(recurrent.A3TGCN(2, 32, periods=12), horizon=12)
    return Torch(model, torch.randn(1, NODES, 2, 12))


@specimen
def astgcn():
    model = attention.ASTGCN(2, 2, 3, 64, 64, 1, 12, 12, NODES, normalization="sym")
    return Torch(model, torch.randn(2, NODES, 2, 12), EDGES)
