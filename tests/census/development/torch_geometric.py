import torch
from torch_geometric import nn

from muon_core.matrix import Matrix
from tests.census.specimen import Either, Torch, specimen

NODES, EDGES = 30, 90


def graph(features):
    return torch.randn(NODES, features), torch.randint(NODES, (2, EDGES))


@specimen(labels={"convs.2.*": "adamw", "convs.0.*": Either("muon"), "*": "muon"})
def gcn():
    return Torch(nn.GCN(1433, 64, 3, 7), *graph(1433))


@specimen
def gat():
    return Torch(nn.GAT(500, 64, 3, 3, heads=8, v2=True), *graph(500))


@specimen(labels={"convs.2.*": "adamw", "convs.0.*": Either("muon"), "*": "muon"})
def sage():
    return Torch(nn.GraphSAGE(100, 256, 3, 47), *graph(100))


@specimen(labels={"lin.*": "adamw", "convs.0.nn.lins.0.*": Either("muon"), "*": "muon"})
def gin():
    return Torch(nn.GIN(9, 64, 3, 2, jk="cat", norm="batch_norm"), *graph(9))


@specimen(
    labels={
        "module_0.weight": Either(Matrix(1, 2)),
        "module_0.root": Either(Matrix(0, 1)),
        "module_2.weight": Matrix(1, 2),
        "module_2.root": Matrix(0, 1),
        "module_4.*": "adamw",
    }
)
def rgcn():
    layer = "x, edges, kinds -> x"
    layers = [(nn.RGCNConv(32, 64, 6), layer), torch.nn.ReLU(), (nn.RGCNConv(64, 64, 6), layer)]
    model = nn.Sequential("x, edges, kinds", [*layers, torch.nn.ReLU(), nn.Linear(64, 4)])
    return Torch(model, *graph(32), torch.arange(EDGES) % 6)


@specimen(labels={"module_0.weight": Matrix(1, 2), "module_1.*": "adamw", "*": "muon"})
def gated():
    layers = [(nn.GatedGraphConv(96, 3), "x, edges -> x"), nn.Linear(96, 10)]
    return Torch(nn.Sequential("x, edges", layers), *graph(50))


@specimen
def attentive_fp():
    model = nn.AttentiveFP(39, 200, 1, edge_dim=10, num_layers=2, num_timesteps=2)
    return Torch(model, *graph(39), torch.randn(EDGES, 10), torch.arange(NODES) // 15)


@specimen(labels={"embedding.*": "adamw", "*.mlp.0.*": Either("muon"), "*": "muon"})
def schnet():
    def all_pairs(positions, batch):
        edges = (batch[:, None] == batch).nonzero().T
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)

    model = nn.SchNet(num_interactions=3, interaction_graph=all_pairs)
    atoms = torch.randint(1, 10, (NODES,))
    return Torch(model, atoms, torch.randn(NODES, 3), torch.arange(NODES) // 15)
