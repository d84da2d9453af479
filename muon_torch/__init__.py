"""Muon as a `torch.optim.Optimizer` that runs on any mesh."""

from muon_core.matrix import Matrix
from muon_core.qk_clip import Attention, QKClip
from muon_torch.api import explain, orthogonalize
from muon_torch.attention import max_attention_logits
from muon_torch.checkpoint.saved import saved_rules
from muon_torch.clip import clip_grad_norm_
from muon_torch.optimizer import Muon
from muon_torch.tracing.api import trace

__all__ = [
    "Attention",
    "Matrix",
    "Muon",
    "QKClip",
    "clip_grad_norm_",
    "explain",
    "max_attention_logits",
    "orthogonalize",
    "saved_rules",
    "trace",
]
