import torch

from tests.census.development._audio import torchaudio
from tests.census.specimen import Either, Torch, specimen

models = torchaudio.models


def first(model, *inputs):
    return model(*inputs)[0]


@specimen(labels={"*.20.*": "adamw", "*.0.*": Either("muon"), "*": "muon"})
def wav2letter():
    return Torch(models.Wav2Letter(input_type="mfcc", num_features=13), torch.randn(2, 13, 40))


@specimen(labels={"out.*": "adamw", "fc1.*": Either("muon"), "*": "muon"})
def deepspeech():
    return Torch(models.DeepSpeech(80, n_hidden=512), torch.randn(2, 1, 10, 80))


@specimen
def conv_tasnet():
    return Torch(models.ConvTasNet(msk_num_layers=3, msk_num_stacks=2), torch.randn(2, 1, 800))


@specimen
def wavernn():
    model = models.WaveRNN([2, 2], n_classes=256, hop_length=4, n_res_block=2)
    return Torch(model, torch.randn(2, 1, 16), torch.randn(2, 1, 128, 8))


@specimen
def tacotron():
    text = torch.randint(148, (2, 8)), torch.tensor([8, 8])
    spectrogram = torch.randn(2, 80, 4), torch.tensor([4, 4])
    return Torch(
        models.Tacotron2(), *text, *spectrogram, forward=lambda model, *x: model(*x)[:3]
    )  # The alignments are not trained.


@specimen(
    labels={
        "*.embedding.*": "adamw",
        "joiner.*": "adamw",
        "*.input_linear.*": Either("muon"),
        "*": "muon",
    }
)
def emformer_transducer():
    model = models.emformer_rnnt_model(
        input_dim=80,
        encoding_dim=256,
        num_symbols=1025,
        segment_length=16,
        right_context_length=4,
        time_reduction_input_dim=32,
        time_reduction_stride=4,
        transformer_num_heads=4,
        transformer_ffn_dim=512,
        transformer_num_layers=2,
        transformer_dropout=0.1,
        transformer_activation="gelu",
        transformer_left_context_length=30,
        transformer_max_memory_size=0,
        transformer_weight_init_scale_strategy="depthwise",
        transformer_tanh_on_mem=True,
        symbol_embedding_dim=128,
        num_lstm_layers=2,
        lstm_layer_norm=True,
        lstm_layer_norm_epsilon=1e-3,
        lstm_dropout=0.3,
    )
    sound = torch.randn(2, 36, 80), torch.tensor([32, 32])
    return Torch(model, *sound, torch.randint(1025, (2, 5)), torch.tensor([5, 5]), forward=first)
