import haiku as hk
import jax
import jax.numpy as jnp
import jraph
from flax import linen

from tests.census.development._jax import from_haiku, from_linen
from tests.census.specimen import Either, specimen

GRAPH = jraph.GraphsTuple(
    nodes=jnp.zeros((30, 9)),
    edges=jnp.zeros((90, 3)),
    senders=jnp.arange(90) % 30,
    receivers=jnp.arange(90) // 3,
    globals=jnp.zeros((1, 1)),
    n_node=jnp.array([30]),
    n_edge=jnp.array([90]),
)


@specimen(
    labels={
        "linear_3.w": "adamw",
        "linear.w": Either("muon"),
        "linear_1.w": Either("muon"),
        "*": "muon",
    }
)
def graph_network():
    def update(*widths):
        return jraph.concatenated_args(hk.nets.MLP(widths))

    def forward(graph):
        graph = jraph.GraphMapFeatures(hk.Linear(128), hk.Linear(128), hk.Linear(128))(graph)
        for _ in range(2):
            graph = jraph.GraphNetwork(*(update(128, 128) for _ in range(3)))(graph)
        return hk.Linear(2)(graph.globals)

    return from_haiku(forward, GRAPH)


@specimen(labels={"Dense_2.*": "adamw", "Dense_0.*": Either("muon"), "*": "muon"})
def convolution():
    class Network(linen.Module):
        @linen.compact
        def __call__(self, graph):
            for _ in range(2):
                graph = jraph.GraphConvolution(linen.Dense(64), add_self_edges=True)(graph)
                graph = graph._replace(nodes=jax.nn.relu(graph.nodes))
            return jraph.GraphConvolution(linen.Dense(7))(graph).nodes

    return from_linen(Network(), GRAPH)


@specimen(labels={"linear_4.w": "adamw", "linear.w": Either("muon"), "*": "muon"})
def attention():
    def logit(sender, receiver, edge):
        return hk.Linear(1)(jnp.concatenate([sender, receiver], axis=-1))

    def forward(graph):
        for _ in range(2):
            graph = jraph.GAT(hk.Linear(64), logit, jax.nn.elu)(graph)
        return hk.Linear(7)(graph.nodes)

    return from_haiku(forward, GRAPH)
