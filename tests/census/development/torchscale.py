import torch

from tests.census.development._support import VOCABULARY, tokens, without
from tests.census.specimen import Torch, specimen

with without("fairscale", "fairscale.nn"):
    from torchscale.architecture import config, decoder, retnet

SIZES = {"vocab_size": VOCABULARY, "decoder_layers": 2, "decoder_embed_dim": 128}


def logits(model, text):
    return model(text)[0]


@specimen
def retention():
    options = config.RetNetConfig(
        decoder_value_embed_dim=216, decoder_ffn_embed_dim=216, decoder_retention_heads=2, **SIZES
    )
    model = retnet.RetNetDecoder(options, torch.nn.Embedding(VOCABULARY, 128))
    return Torch(model, tokens(), forward=logits)


@specimen
def magneto():
    options = config.DecoderConfig(
        decoder_ffn_embed_dim=512,
        decoder_attention_heads=2,
        rel_pos_buckets=32,
        max_rel_pos=128,
        **SIZES,
    )
    return Torch(
        decoder.Decoder(options, torch.nn.Embedding(VOCABULARY, 128)), tokens(), forward=logits
    )
