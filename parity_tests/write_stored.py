"""Stores runs of fused stock layers. Run it as a script, with a release first on PYTHONPATH."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import torch
from torch import nn

import muon_jax
import muon_torch
import muon_torch.interop

RATE = 0.1


def draw(shape, step):
    return np.random.default_rng([step, *shape]).standard_normal(shape, np.float32)


def torch_model():
    model = nn.ModuleDict({"attn": nn.MultiheadAttention(4, 2), "rnn": nn.LSTM(3, 4)})
    model["gate_up_proj"] = nn.Linear(4, 8)  # The second release split this one, and no other.
    for param in model.parameters():
        param.data.copy_(torch.from_numpy(draw(param.shape, 0)))
    return model


def torch_step(model, optimizer, step):
    """Returns each parameter's update."""
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    for param in model.parameters():
        param.grad = torch.from_numpy(draw(param.shape, step))
    optimizer.step()
    return {name: (x.detach() - before[name]).numpy() for name, x in model.named_parameters()}


def nnx_gru():
    return {
        "gru": {"dense_i": {"kernel": draw((3, 12), 0)}, "dense_h": {"kernel": draw((4, 12), 0)}}
    }


def one_key_head():
    shapes = {"query": (6, 2, 3), "key": (6, 1, 3), "value": (6, 1, 3), "out": (2, 3, 6)}
    return {"attn": {name: {"kernel": draw(shape, 0)} for name, shape in shapes.items()}}


def jax_step(params, transformation, state, step):
    """Returns each parameter's update, and the new state."""
    grads = jax.tree.map(lambda x: draw(x.shape, step), params)
    updates, state = jax.jit(transformation.update)(grads, state, params)
    (layers,) = updates.values()
    return {name: np.asarray(x["kernel"]) for name, x in layers.items()}, state


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    model = torch_model()
    optimizer = muon_torch.Muon(model, RATE)
    torch_step(model, optimizer, 1)
    torch.save(optimizer.state_dict(), folder / "state_dict.pt")
    muon_torch.interop.save(folder / "run.safetensors", optimizer)
    np.savez(folder / "torch.npz", **torch_step(model, optimizer, 2))

    for name, params in {"gru": nnx_gru(), "attention": one_key_head()}.items():
        muon = muon_jax.muon(RATE)
        _, state = jax_step(params, muon, muon.init(params), 1)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((muon, jax.device_get(state))))
        np.savez(folder / f"{name}.npz", **jax_step(params, muon, state, 2)[0])


if __name__ == "__main__":
    write(Path(sys.argv[1]))
