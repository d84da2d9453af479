"""Fine-tunes small pretrained models with Muon and with AdamW, over a range of rates."""
