"""xLSTM: a language model with both kinds of block."""

import torch
import xlstm

from muon_torch import Matrix
from tests.census.specimen import Torch, specimen

BY_HEAD = Matrix(inputs=2, outputs=1)


@specimen(
    labels={
        "token_embedding.*": "adamw",
        "lm_head.*": "adamw",
        "*.conv1d.*": "adamw",
        "*.xlstm.[qkv]_proj.weight": BY_HEAD,
        "*.xlstm.[ifzo]gate.weight": BY_HEAD,
        "*._recurrent_kernel_": BY_HEAD,
        "*": "muon",
    }
)
def language_model():
    config = xlstm.xLSTMLMModelConfig(
        mlstm_block=xlstm.mLSTMBlockConfig(),
        slstm_block=xlstm.sLSTMBlockConfig(slstm=xlstm.sLSTMLayerConfig(backend="vanilla")),
        slstm_at=[1],
        num_blocks=3,
        embedding_dim=128,
        context_length=256,
        vocab_size=1000,
    )
    return Torch(xlstm.xLSTMLMModel(config), torch.randint(1000, (2, 12)))
