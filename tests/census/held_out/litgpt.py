"""LitGPT: named configurations, made narrow and shallow."""

import torch
from litgpt import GPT, lora

from muon_torch import Matrix
from tests.census.specimen import Torch, specimen

SMALL = {"n_layer": 2, "n_embd": 128, "n_head": 4, "padded_vocab_size": 1024, "block_size": 64}
ENDS = {"transformer.wte.*": "adamw", "lm_head.*": "adamw"}


def tokens():
    return torch.randint(1024, (2, 12))


@specimen(labels=ENDS | {"*": "muon"})
def llama3():
    model = GPT.from_name("Llama-3-8B", n_query_groups=2, intermediate_size=448, **SMALL)
    return Torch(model, tokens())


@specimen(labels=ENDS | {"*": "muon"})
def pythia():
    return Torch(GPT.from_name("pythia-14m", **SMALL), tokens())


@specimen(labels=ENDS | {"*.mlp.gate.weight": "adamw", "*": "muon"})
def mixtral():
    widths = {"n_query_groups": 2, "intermediate_size": 448}
    return Torch(GPT.from_name("Mixtral-8x7B-v0.1", **widths, **SMALL), tokens())


# The second factor is a convolution with a group for the queries and one for the values.
@specimen(labels={"*.lora_A": "muon", "*.lora_B": Matrix(inputs=1, outputs=0, split=2)})
def llama2_lora():
    adapters = {"lora_r": 8, "lora_alpha": 16, "lora_query": True, "lora_value": True}
    model = lora.GPT.from_name("Llama-2-7b-hf", intermediate_size=344, **adapters, **SMALL)
    lora.mark_only_lora_as_trainable(model)
    return Torch(model, tokens())
