from recurrentgemma import common
from recurrentgemma.jax import griffin

from muon_core.matrix import Matrix
from tests.census.development._jax import POSITIONS, TOKENS, from_linen
from tests.census.development._support import VOCABULARY
from tests.census.specimen import Jax, specimen

RECURRENT, ATTENTION = common.TemporalBlockType.RECURRENT, common.TemporalBlockType.ATTENTION


def language_model(*blocks):
    config = common.GriffinConfig(VOCABULARY, 256, 768, 4, blocks, True, 2048, 30.0)
    case = from_linen(griffin.Griffin(config), TOKENS, POSITIONS, return_cache=False)
    return Jax(lambda *inputs: case.function(*inputs)[0], case.params, *case.inputs)


@specimen(
    labels={
        "*.ffw_up.w": Matrix(1, (0, 2)),
        "*_gate.w": Matrix(1, 2),
        "embedder.*": "adamw",
        "*.conv_1d.w": "adamw",
        "*.b": "adamw",
        "*": "muon",
    }
)
def hybrid():
    return language_model(RECURRENT, RECURRENT, ATTENTION)


@specimen
def hawk():
    return language_model(RECURRENT, RECURRENT)
