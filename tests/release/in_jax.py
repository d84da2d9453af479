"""The stored run in JAX, through the public surface alone, so that any release can run it."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import muon_jax
import muon_jax.interop
from tests.release import problem
from tests.release.problem import AFTER, BEFORE, CONFIGS, RATE, values

SHAPES = {
    "embed": {"embedding": (6, 4)},
    "qkv": {"kernel": (4, 12), "bias": (12,)},
    "down": {"kernel": (12, 4)},
}
RULES = {"qkv.kernel": muon_jax.Matrix(split=(4, 4, 4))}


class Run:
    shapes = SHAPES

    def __init__(self, config, **changes):
        dtype, options = CONFIGS[config]
        self.start(dtype, {"rules": RULES, **options, **changes})

    def start(self, dtype, options):
        self.dtype, self.options = dtype, options
        self.tx = muon_jax.muon(RATE, **self.options)
        self.params = self.tree("weight")
        self.state = self.tx.init(self.params)

    def tree(self, seed):
        return {
            layer: {
                k: jnp.asarray(values(s, layer, k, seed), self.dtype) for k, s in leaves.items()
            }
            for layer, leaves in self.shapes.items()
        }

    def steps_taken(self):
        return {int(self.state.count)}

    def precise_weights(self):
        weights = self.state.master if self.options.get("master_weights") else self.params
        leaves = jax.tree.leaves_with_path(weights)
        return {jax.tree_util.keystr(path): np.array(x, np.float32) for path, x in leaves}

    def advance(self, steps=AFTER):
        """Returns how far the weights moved."""
        before, update = self.precise_weights(), jax.jit(self.tx.update)
        for step in steps:
            updates, self.state = update(self.tree(step), self.state, self.params)
            self.params = optax.apply_updates(self.params, updates)
        return problem.moved(before, self.precise_weights())

    @property
    def stored(self):
        return {"params": self.params, "state": self.state}

    def restore(self, stored):
        self.params, self.state = stored["params"], stored["state"]

    def from_orbax(self, folder):
        with ocp.StandardCheckpointer() as checkpointer:
            self.restore(checkpointer.restore((folder / "orbax").resolve(), self.stored))

    def from_flax(self, folder):
        data = (folder / "flax.msgpack").read_bytes()
        self.restore(flax.serialization.from_bytes(self.stored, data))

    def from_pickle(self, folder):
        self.tx, stored = pickle.loads((folder / "state.pickle").read_bytes())
        self.restore(stored)

    def from_interop(self, folder):
        self.params, self.state = muon_jax.interop.load(
            folder / "run.safetensors", self.params, self.state, options=self.options
        )


# The models of `rerouted.py`, by the names of their folders.
MODELS = {
    "jax": {
        "conv": {"kernel": (2, 2, 2, 4), "bias": (4,)},
        "mix": {"kernel": (3, 1, 4), "bias": (4,)},
        "fc": {"kernel": (4, 8)},
        "gate_up_proj": {"kernel": (8, 12)},
        "actor": {"kernel": (6, 3)},
    },
    "jax_mlp": {
        "Dense_0": {"kernel": (8, 6), "bias": (6,)},
        "Dense_1": {"kernel": (6, 6)},
        "Dense_2": {"kernel": (6, 3)},
    },
    "jax_placed": {
        "shared": {"mixing": (7, 9), "layer_scale1": (1, 4, 1)},
        "blocks_0/gate_up_proj": {"kernel": (4, 12)},
        "blocks_0/down_proj": {"kernel": (6, 4)},
        "blocks_0/score": {"kernel": (4, 4)},
        "mlp_extractor/policy_net": {"kernel": (4, 8)},
        "mlp_extractor/value_net": {"kernel": (4, 8)},
        "action_net": {"kernel": (8, 13), "bias": (13,)},
        "widening_0": {"kernel": (6, 16)},
        "widening_1": {"kernel": (16, 40)},
        "denoiser_0": {"kernel": (10, 14)},
        "denoiser_1": {"kernel": (14, 10)},
    },
}


class Rerouted(Run):
    """A model that releases have routed in different ways."""

    def __init__(self, model="jax", **options):
        self.shapes = MODELS[model]
        self.start("float32", problem.DECAYS | options)


def store(run, folder):
    run.advance(BEFORE)
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        checkpointer.save((folder / "orbax").resolve(), run.stored)
    (folder / "orbax" / "commit_success.txt").write_text("")  # It names the writer's folder.
    (folder / "flax.msgpack").write_bytes(flax.serialization.to_bytes(run.stored))
    # A pickled Flax TrainState holds the transformation too.
    (folder / "state.pickle").write_bytes(pickle.dumps((run.tx, jax.device_get(run.stored))))
    muon_jax.interop.save(folder / "run.safetensors", run.params, run.state, options=run.options)
    np.savez(folder / "next.npz", **run.advance())


def store_nearest(config, folder):
    run = Run(config, **problem.NEAREST)
    run.from_flax(folder)
    np.savez(folder / "nearest.npz", **run.advance(problem.NEXT))


def exact_digests(config):
    def tree(seed):
        return {name: values(shape, name, seed) for name, shape in problem.EXACT_SHAPES.items()}

    rules = {"fused": muon_jax.Matrix(1, 0, problem.EXACT_SPLIT), "*": muon_jax.Matrix(1, 0)}
    tx = muon_jax.muon(RATE, rules=rules, reproducible=True, **problem.EXACT_CONFIGS[config])
    params = tree("weight")
    state, update = tx.init(params), jax.jit(tx.update)
    for step in BEFORE:
        updates, state = update(tree(step), state, params)
        params = optax.apply_updates(params, updates)
    return problem.digests(params)
