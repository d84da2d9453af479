"""Gets a step ready: everything that can fail happens here, before a weight or a state changes."""

from muon_torch.engine.binding import Call
from muon_torch.engine.prepare import Engine

__all__ = ["Call", "Engine"]
