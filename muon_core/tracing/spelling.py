"""Writes the decisions of a trace as ordinary rules."""

import dataclasses
from collections.abc import Mapping, Sequence

from muon_core.matrix import Matrix, View
from muon_core.routing import ADAMW, MUON, Param, Router
from muon_core.routing.rules import Rule, condense, spell
from muon_core.tracing.decisions import Decision


def as_rules(decisions: Mapping[str, Decision], params: Sequence[Param]) -> dict[str, Rule]:
    """Returns a few globs that give each parameter its decision. Vectors need none."""
    usual = _usual_views(params)
    decided = [x for x in params if x.name in decisions and len(x.shape) > 1]
    wanted = {x.name: _rule(x, decisions[x.name].matrix, usual.get(x.name)) for x in decided}
    spelt = wanted | {name: wanted[x.name] for x in decided for name in x.spellings}
    found = condense(spelt, [name for x in params for name in x.spellings])
    return {glob: rule for glob, (rule, name) in found.items() if name in wanted}


def _usual_views(params: Sequence[Param]) -> dict[str, View | None]:
    """Returns the matrices that the rule "muon" would give, as far as the defaults can tell."""
    shaped = [dataclasses.replace(x, dtype="float32") for x in params]
    try:
        return {x.param.name: x.view for x in Router.of({"*": ADAMW}).route(shaped)}
    except ValueError:
        return {}


def _rule(param: Param, matrix: Matrix | None, usual: View | None) -> Rule:
    """Keeps the split of a fused layer, which its one product does not show."""
    if matrix is None:
        return ADAMW
    view = View.of(param.name, param.shape, matrix)
    if usual is None or _long(view, view.outputs) != _long(usual, usual.outputs):
        return matrix
    is_as_fine = view.interleave == usual.interleave and len(usual.split) % len(view.split) == 0
    if len(view.split) > 1 and not is_as_fine:
        return matrix
    if _long(view, view.inputs) == _long(usual, usual.inputs):
        return MUON
    return spell(
        dataclasses.replace(usual, inputs=view.inputs, outputs=_long(usual, usual.outputs))
    )


def _long(view: View, axes: Sequence[int]) -> tuple[int, ...]:
    """Leaves out the axes of length 1, which may lie on any side."""
    return tuple(sorted(axis for axis in axes if view.shape[axis] > 1))
