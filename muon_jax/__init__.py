"""Muon as an Optax transformation that runs on any mesh."""

from muon_core.matrix import Matrix
from muon_core.qk_clip import Attention, QKClip
from muon_jax.api import _unpickle as _unpickle
from muon_jax.api import explain, muon, orthogonalize, scale_by_muon
from muon_jax.attention import max_attention_logits
from muon_jax.migrations import saved_rules
from muon_jax.read_diagnostics import diagnostics
from muon_jax.state import ExtendedMuonState, MuonState
from muon_jax.tracing import trace

__all__ = [
    "Attention",
    "ExtendedMuonState",
    "Matrix",
    "MuonState",
    "QKClip",
    "diagnostics",
    "explain",
    "max_attention_logits",
    "muon",
    "orthogonalize",
    "saved_rules",
    "scale_by_muon",
    "trace",
]
