"""OpenAI's Whisper: the widths of "tiny", with fewer layers, frames and tokens."""

import torch
from whisper.model import ModelDimensions, Whisper

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen


@specimen(labels={"encoder.conv1.*": INPUT, "decoder.*_embedding*": "adamw", "*": "muon"})
def tiny():
    model = Whisper(ModelDimensions(80, 50, 384, 6, 2, 5000, 448, 384, 6, 2))
    torch.nn.init.normal_(model.decoder.positional_embedding, std=0.01)  # It is left empty.
    return Torch(model, torch.randn(2, 80, 100), torch.randint(5000, (2, 12)))
