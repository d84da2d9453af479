from tests.census.development._support import VOCABULARY, tokens, without
from tests.census.specimen import Torch, specimen

ABSENT = (
    "torchao",
    "torchao.dtypes",
    "torchao.dtypes.nf4tensor",
    "torchao.utils",
    "tiktoken",
    "tiktoken.load",
    "datasets",
    "torchtune.data",
    "torchtune.data._prompt_templates",
)
with without(*ABSENT, init_of="torchtune"), without(init_of="torchtune.models.llama3"):
    from torchtune.models.llama3 import _component_builders as builders
    from torchtune.modules import peft

SIZES = {
    "vocab_size": VOCABULARY,
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 1,
    "embed_dim": 128,
    "max_seq_len": 64,
}


def adapted(**options):
    layers = ["q_proj", "v_proj", "output_proj"]
    model = builders.lora_llama3(layers, True, lora_rank=8, lora_alpha=16, **SIZES, **options)
    peft.set_trainable_params(model, peft.get_adapter_params(model))
    return Torch(model, tokens())


@specimen
def full():
    return Torch(builders.llama3(**SIZES), tokens())


@specimen
def lora():
    return adapted(apply_lora_to_output=True)


@specimen
def dora():
    return adapted(use_dora=True)
