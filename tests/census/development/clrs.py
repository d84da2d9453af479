import jax

from tests.census.development._jax import KEY
from tests.census.development._support import without
from tests.census.specimen import Jax, specimen

with without("tensorflow", init_of="clrs"):
    import tensorflow

    tensorflow.Tensor = type("Tensor", (), {})  # It asks whether its names are tensors.
    from clrs._src import baselines, processors, samplers


def reasoner(algorithm, processor, heads=1, **options):
    sampler, spec = samplers.build_sampler(algorithm, num_samples=2, length=4, seed=0)
    batch = sampler.next(2)
    factory = processors.get_processor_factory(processor, True, nb_triplet_fts=8, nb_heads=heads)
    net = baselines.BaselineModel(spec, batch, factory, 128, encode_hints=True, **options).net_fn
    call = {
        "repred": False,
        "algorithm_index": 0,
        "return_hints": True,
        "return_all_outputs": False,
    }
    params = jax.eval_shape(lambda: net.init(KEY, [batch.features], **call))
    return Jax(lambda params, x: net.apply(params, KEY, [x], **call), params, batch.features)


@specimen
def triplet_mpnn():
    return reasoner("dijkstra", "triplet_gmpnn")


@specimen
def gat_with_lstm():
    return reasoner("bfs", "gatv2", heads=4, use_lstm=True)


@specimen
def pointer_graph_network():
    return reasoner("bellman_ford", "pgn")
