from minGRU_pytorch.minLM import minLM

from tests.census.development._support import tokens
from tests.census.specimen import Torch, specimen


@specimen(
    labels={"token_emb.*": "adamw", "to_logits.*": "adamw", "*.net.0.weight": "adamw", "*": "muon"}
)
def gru():
    return Torch(minLM(num_tokens=256, dim=512, depth=2, enable_conv=True), tokens() % 256)


@specimen
def lstm():
    return Torch(minLM(num_tokens=1000, dim=128, depth=2, use_lstm=True), tokens())
