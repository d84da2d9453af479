"""Reads the rules from how a forward pass uses each parameter. No name plays a part in that."""

from muon_core.tracing.decisions import Decision, decide
from muon_core.tracing.graph import Graph, Kernel, Node, Op
from muon_core.tracing.spelling import as_rules

__all__ = ["Decision", "Graph", "Kernel", "Node", "Op", "as_rules", "decide"]
