"""The demo: Muon against AdamW on a mesh, with the PyTorch twin in step. Start at `__main__`."""
