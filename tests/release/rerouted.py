"""Models that releases have routed in different ways, with and without a rule."""

import torch
from torch import nn

import muon_torch
from tests.release import in_torch
from tests.release.problem import DECAYS, RATE, values


class Moved(nn.Module):
    """A depthwise convolution and a head leave Muon, a hidden `fc` joins it, and a split is new."""

    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(2, 4, 2), nn.Conv1d(4, 4, 3, groups=4)
        self.fc, self.gate_up_proj = nn.Linear(4, 8), nn.Linear(8, 12)
        self.actor = nn.Linear(6, 3)


class Refined(nn.Module):
    """Nothing moves, but a weight is split and a table no longer decays."""

    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.zeros(1, 3, 4))
        self.gate_up_proj, self.down_proj = nn.Linear(4, 12), nn.Linear(6, 4)

    def no_weight_decay(self):
        return {"pos_embed"}


def mlp():
    """Only its width shows the head, which stayed with Muon beside any rule."""
    return nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 3, bias=False))


class ChannelNorm(nn.Module):
    """Every release has decayed `g`, and has exempted the other for its name."""

    def __init__(self):
        super().__init__()
        self.g, self.layer_scale1 = (nn.Parameter(torch.zeros(1, 4, 1)) for _ in range(2))


class Placed(nn.Module):
    """Two heads and a bare matrix leave Muon, hidden layers join it, and `w_in` is turned."""

    def __init__(self):
        super().__init__()
        self.mixing = nn.Parameter(torch.zeros(7, 9))
        block = _linears(gate_up_proj=(4, 12), down_proj=(6, 4), score=(4, 4))
        block.w_in, block.b_in = nn.Parameter(torch.zeros(4, 6)), nn.Parameter(torch.zeros(6))
        block.add_module("post", ChannelNorm())
        self.blocks = nn.ModuleList([block])
        self.mlp_extractor = _linears(policy_net=(4, 8), value_net=(4, 8))
        self.action_net = nn.Linear(8, 13)
        self.denoiser = nn.Sequential(nn.Linear(10, 14), nn.Linear(14, 10, bias=False))
        self.widening = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 40, bias=False))


def _linears(**sides):
    return nn.ModuleDict({name: nn.Linear(*x, bias=False) for name, x in sides.items()})


MODELS = {"moved": Moved, "refined": Refined, "mlp": mlp, "placed": Placed}


class TorchRun(in_torch.Run):
    def __init__(self, model, sharded=False, **options):
        self.model, self.extra = MODELS[model](), {}
        for name, param in self.model.named_parameters():
            param.data.copy_(torch.from_numpy(values(param.shape, name, "weight")))
        if sharded:
            in_torch.fsdp(self.model)
        if model == "placed":  # The default scaling is the same for a matrix and its transpose.
            options["scaling"] = "spectral"
        self.optimizer = muon_torch.Muon(self.model, RATE, **DECAYS, **options)
