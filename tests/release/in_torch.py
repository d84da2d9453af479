"""The stored run in torch, through the public surface alone, so that any release can run it."""

import pickle
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import muon_torch
import muon_torch.compat
import muon_torch.interop
from tests.release import problem
from tests.release.problem import AFTER, BEFORE, CONFIGS, RATE, values
from tests.torch_twin.layouts import fsdp
from tests.torch_twin.ranks import run_on_ranks

RULES = {"qkv.weight": muon_torch.Matrix(split=(4, 4, 4))}


def whole(x):
    """Joins FSDP's shards. A rank has aborted, rarely, after a run of `full_tensor` on gloo."""
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, x.to_local().double().numpy().ravel())
    return np.concatenate(shards).reshape(x.shape)


class Run:
    def __init__(self, config, sharded=False, **changes):
        dtype, options = CONFIGS[config]
        layers = {"embed": nn.Embedding(6, 4), "qkv": nn.Linear(4, 12), "down": nn.Linear(12, 4)}
        self.model = nn.ModuleDict(layers).to(getattr(torch, dtype))
        for name, param in self.model.named_parameters():
            param.data.copy_(torch.from_numpy(values(param.shape, name, "weight")))
        if sharded:
            for layer in self.model.values():
                fsdp(layer)
        self.optimizer = muon_torch.Muon(self.model, RATE, **{"rules": RULES, **options, **changes})
        self.extra = {}

    def steps_taken(self):
        return {int(state["step"]) for state in self.optimizer.state.values()}

    def precise_weights(self):
        weights = {}
        for name, param in self.model.named_parameters():
            x = self.optimizer.state.get(param, {}).get("master", param).detach()
            weights[name] = whole(x) if isinstance(x, DTensor) else x.double().numpy()
        return weights

    def advance(self, steps=AFTER):
        """Returns how far the weights moved."""
        before = self.precise_weights()
        for step in steps:
            for name, param in self.model.named_parameters():
                grad = torch.from_numpy(values(param.shape, name, step)).to(param.dtype)
                if isinstance(param, DTensor):
                    grad = DTensor.from_local(grad, param.device_mesh)
                    grad = grad.redistribute(placements=param.placements)
                param.grad = grad if param.requires_grad else None
            self.optimizer.step(**self.extra)
        self.model.zero_grad()
        return problem.moved(before, self.precise_weights())

    def distributed_state(self):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def from_state_dict(self, folder):
        model, optimizer = torch.load(folder / "state_dict.pt", weights_only=True)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def from_pickle(self, folder):
        self.model, self.optimizer, self.extra = pickle.loads(
            (folder / "optimizer.pickle").read_bytes()
        )

    def from_distributed(self, folder):
        state = self.distributed_state()
        dcp.load(state, checkpoint_id=folder / "distributed", no_dist=not dist.is_initialized())
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def from_interop(self, folder):
        muon_torch.interop.load(folder / "run.safetensors", self.optimizer)

    def pickle(self, folder):
        (folder / "optimizer.pickle").write_bytes(
            pickle.dumps((self.model, self.optimizer, self.extra))
        )


def _write_on_ranks(kind, config, folder):
    run = kind(config, sharded=True)
    run.advance(BEFORE)
    dcp.save(run.distributed_state(), checkpoint_id=folder / "distributed")


def store(kind, config, folder):
    run = kind(config)
    run.advance(BEFORE)
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], folder / "state_dict.pt")
    run.pickle(folder)
    muon_torch.interop.save(folder / "run.safetensors", run.optimizer)
    np.savez(folder / "next.npz", **run.advance())
    run_on_ranks(_write_on_ranks, 2, kind, config, folder)


def store_nearest(config, folder):
    run = Run(config, **problem.NEAREST)
    run.from_state_dict(folder)
    np.savez(folder / "nearest.npz", **run.advance(problem.NEXT))


def _with_qk_clip_and_an_untrained_stack(run):
    run.model.stack = nn.Parameter(torch.ones(2, 3, 4), requires_grad=False)
    clip = muon_torch.QKClip({"": muon_torch.Attention(2, qkv="qkv")})
    run.extra = {"max_logits": {"": torch.tensor([400.0, 10.0])}}
    return muon_torch.Muon(run.model, RATE, qk_clip=clip)


def _drop_in(run):
    matrices, others = ([p for p in run.model.parameters() if p.ndim == n] for n in (2, 1))
    return muon_torch.compat.SingleDeviceMuonWithAuxAdam(
        [{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False, "lr": RATE}]
    )


def _halves_with_one_name_and_one_rate(run):
    group = {"params": [*run.model.named_parameters()], "name": "all"}
    sys.modules.setdefault("pytorch_lightning", None)  # Only then did version 2 mark the names.
    return muon_torch.Muon([group], torch.tensor(RATE))


# Optimizers whose pickles name further classes.
PICKLED = {
    "qk_clip": _with_qk_clip_and_an_untrained_stack,
    "drop_in": _drop_in,
    "halves": _halves_with_one_name_and_one_rate,
}


def write_pickled(name, folder):
    run = Run("default")
    run.optimizer = PICKLED[name](run)
    run.advance(BEFORE)
    run.pickle(folder)
    np.savez(folder / "next.npz", **run.advance())


def write_explanation(folder):
    explanation = muon_torch.explain(Run("default").model, RULES)
    (folder / "explanation.pickle").write_bytes(pickle.dumps((explanation, str(explanation))))


def exact_digests(config):
    shapes = problem.EXACT_SHAPES
    params = {n: nn.Parameter(torch.from_numpy(values(s, n, "weight"))) for n, s in shapes.items()}
    rules = {"fused": muon_torch.Matrix(split=problem.EXACT_SPLIT)}
    options = problem.EXACT_CONFIGS[config]
    optimizer = muon_torch.Muon(params, RATE, rules=rules, reproducible=True, **options)
    for step in BEFORE:
        for name, param in params.items():
            param.grad = torch.from_numpy(values(param.shape, name, step))
        optimizer.step()
    return problem.digests({name: param.detach() for name, param in params.items()})
