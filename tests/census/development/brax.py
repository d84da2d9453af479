import jax
import jax.numpy as jnp

from tests.census.development._jax import KEY
from tests.census.development._support import without
from tests.census.specimen import Either, Jax, specimen

with without(init_of="brax"):  # Its networks need no physics.
    from brax.training import networks

STATE, ACTION = jnp.zeros((2, 27)), jnp.zeros((2, 8))


def together(**parts):
    """Each part is a network and its inputs. One optimizer trains them all."""

    def function(params, inputs):
        return [net.apply(None, params[name], *inputs[name]) for name, (net, *_) in parts.items()]

    params = {name: jax.eval_shape(net.init, KEY) for name, (net, *_) in parts.items()}
    return Jax(function, params, {name: inputs for name, (_, *inputs) in parts.items()})


@specimen(labels={"policy.*.hidden_4.*": "adamw", "*.hidden_0.*": Either("muon"), "*": "muon"})
def ppo():
    policy = networks.make_policy_network(16, 27, hidden_layer_sizes=(32,) * 4)
    value = networks.make_value_network(27, hidden_layer_sizes=(256,) * 5)
    return together(policy=(policy, STATE), value=(value, STATE))


@specimen(labels={"policy.params.Dense_?.*": "adamw", "*.hidden_0.*": Either("muon"), "*": "muon"})
def sac():
    policy = networks.make_policy_network(
        8, 27, distribution_type="normal", state_dependent_std=True
    )
    critics = networks.make_q_network(27, 8, layer_norm=True)
    return together(policy=(policy, STATE), q=(critics, STATE, ACTION))


@specimen(labels={"policy.*.hidden_2.*": "adamw", "*.Conv_0.*": Either("muon"), "*": "muon"})
def vision():
    sizes, seen = {"pixels/view": (64, 64, 3)}, {"pixels/view": jnp.zeros((2, 64, 64, 3))}
    policy = networks.make_policy_network_vision(sizes, 16)
    return together(policy=(policy, seen), value=(networks.make_value_network_vision(sizes), seen))
