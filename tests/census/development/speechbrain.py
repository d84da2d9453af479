import torch

import tests.census.development._audio  # noqa: F401
from muon_core.matrix import Matrix
from tests.census.development._support import VOCABULARY, tokens, without
from tests.census.specimen import Either, Torch, specimen

with without("soundfile", "hyperpyyaml"):
    from speechbrain.lobes.models import CRDNN, ECAPA_TDNN, RNNLM, HifiGAN, Xvector
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
    from speechbrain.nnet.linear import Linear

SPEAKERS = 1211


@specimen(labels={"1.weight": "adamw", "0.blocks.0.*": Either("muon"), "*": "muon"})
def ecapa():
    encoder = ECAPA_TDNN.ECAPA_TDNN(80)
    model = torch.nn.Sequential(encoder, ECAPA_TDNN.Classifier(192, out_neurons=SPEAKERS))
    return Torch(model, torch.randn(2, 20, 80))


@specimen(labels={"1.out.*": "adamw", "0.blocks.0.*": Either("muon"), "*": "muon"})
def xvector():
    classifier = Xvector.Classifier([None, None, 512], out_neurons=SPEAKERS)
    return Torch(torch.nn.Sequential(Xvector.Xvector(), classifier), torch.randn(2, 20, 40))


@specimen(
    labels={
        "*.norm.*": "adamw",
        "1.w.*": "adamw",
        "*.block_0.conv_1.*": Either("muon"),
        "*": "muon",
    }
)
def crdnn():
    encoder = CRDNN.CRDNN(input_size=40, rnn_layers=2, rnn_neurons=256)
    return Torch(torch.nn.Sequential(encoder, Linear(40, input_size=512)), torch.randn(2, 6, 40))


@specimen(labels={"embedding.*": "adamw", "out.*": "adamw", "*": "muon"})
def language_model():
    return Torch(RNNLM.RNNLM(VOCABULARY, rnn_neurons=512), tokens())


@specimen(
    labels={
        "*.pos_bias_?": "adamw",
        "*_module.conv.*": "adamw",
        "*.emb.*": "adamw",
        "*_lin.w.*": "adamw",
        "*.custom_src_module.*": Either("muon"),
        "*": "muon",
    }
)
def conformer():
    def forward(model, sound, text):
        encoded, decoded = model["transformer"](sound, text, torch.ones(2))
        return model["ctc_lin"](encoded), model["seq_lin"](decoded)

    transformer = TransformerASR(
        VOCABULARY,
        input_size=640,
        d_model=144,
        nhead=4,
        num_encoder_layers=2,
        num_decoder_layers=2,
        d_ffn=1024,
        encoder_module="conformer",
        attention_type="RelPosMHAXL",
        normalize_before=True,
        causal=False,
    )
    heads = {name: Linear(VOCABULARY, input_size=144) for name in ("ctc_lin", "seq_lin")}
    model = torch.nn.ModuleDict({"transformer": transformer} | heads)
    return Torch(model, torch.randn(2, 20, 640), tokens(), forward=forward)


@specimen(
    labels={
        "ups.*": Matrix((0, 2), 1),
        "conv_post.*": "adamw",
        "conv_pre.*": Either("muon"),
        "*": "muon",
    }
)
def hifigan():
    dilations = [[1, 3, 5]] * 3
    model = HifiGAN.HifiganGenerator(
        80, 1, "1", dilations, [3, 7, 11], [16, 16, 4, 4], 128, [8, 8, 2, 2]
    )
    return Torch(model, torch.randn(2, 80, 8))
