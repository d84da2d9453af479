import types

import jax
import jax.numpy as jnp

from tests.census.development._jax import KEY
from tests.census.development._support import without
from tests.census.specimen import Jax, specimen

ABSENT = [
    f"jumanji.environments{name}"
    for name in ("", ".routing.tsp", ".routing.snake", ".logic.game_2048")
]
with without("distrax", *ABSENT, init_of="jumanji"), without(init_of="jumanji.training.networks"):
    from jumanji.training.networks.game_2048 import actor_critic as game_2048
    from jumanji.training.networks.snake import actor_critic as snake
    from jumanji.training.networks.tsp import actor_critic as tsp


def agent(actor, critic, **seen):
    """One optimizer trains both."""
    parts = {"actor": actor, "critic": critic}

    def function(params, seen):
        return [
            net.apply(params[name], types.SimpleNamespace(**seen)) for name, net in parts.items()
        ]

    def init():
        return {name: net.init(KEY, types.SimpleNamespace(**seen)) for name, net in parts.items()}

    return Jax(function, jax.eval_shape(init), seen)


@specimen
def snake_agent():
    return agent(
        snake.make_snake_cnn(4, [64, 64], 32, 4000),
        snake.make_snake_cnn(1, [128, 128], 32, 4000),
        grid=jnp.zeros((2, 12, 12, 5)),
        step_count=jnp.zeros(2),
        action_mask=jnp.ones((2, 4), bool),
    )


@specimen
def tile_agent():
    return agent(
        game_2048.make_network_cnn(4, [128, 128], 32),
        game_2048.make_network_cnn(1, [256, 256], 32),
        board=jnp.zeros((2, 4, 4), int),
        action_mask=jnp.ones((2, 4), bool),
    )


@specimen
def travelling_salesman():
    sizes = 2, 8, 16, [512], False
    return agent(
        tsp.make_actor_network_tsp(*sizes),
        tsp.make_critic_network_tsp(*sizes),
        coordinates=jnp.zeros((2, 20, 2)),
        position=jnp.zeros(2, int),
        trajectory=jnp.zeros((2, 20), int),
        action_mask=jnp.ones((2, 20), bool),
    )
