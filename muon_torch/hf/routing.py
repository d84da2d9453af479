"""What Muon finds in a Hugging Face model, written out as rules."""

import functools
import glob
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from muon_core.routing import ADAMW, MUON, Route, Router, Rules, evidence
from muon_core.routing import per_head as by_head
from muon_core.routing.records import AUTO
from muon_core.routing.rules import Rule, spell
from muon_torch import Matrix
from muon_torch.checkpoint.migrations import NO_RULES
from muon_torch.describe import declared, head_sizes
from muon_torch.groups import routing
from muon_torch.placement import stand_ins


def rules(model: nn.Module, *, per_head: bool = False) -> dict[str, Rule]:
    """Returns the routing rules of a `transformers` model, with or without PEFT adapters.

    Fused projections are split into the matrices that they hold, and each expert is a matrix of
    its own. Embeddings, heads, routers and the adapters on them go to AdamW. `Muon` finds all that
    by itself, and has `per_head` too, so call this only to edit the rules.

    Args:
        model: The model.
        per_head: Orthogonalize each head of the query, key and value projections on its own.

    Returns:
        A rule for each exact parameter name, for `Muon(model, rules=...)` and `explain`.

    Raises:
        ValueError: If `per_head` is set and no attention layer has a known layout.
    """
    model = stand_ins.unflattened(model)
    routes = _routes(model)
    rest = (x for x in routes.values() if x.rule == ADAMW and len(x.param.shape) > 1)
    found: dict[str, Rule] = {_glob(x): ADAMW for x in rest} | _splits(model, routes)
    if per_head:
        known, unknown = _projections([*routes.values()])
        if not known:
            raise ValueError(by_head.problem(unknown, [x.param for x in routes.values()]))
        found |= {_glob(x): _split_of(x) for x in known}
    return found


def with_splits(model: nn.Module, own: Rules | None, per_head: bool) -> Rules:
    """Returns the user's rules, followed by the model's splits, but for those of `per_head`.

    As rules, the splits also hold for a checkpoint that does not record its own. A "muon"
    for one name, as from `saved_rules`, keeps its split.
    """
    router, model = Router.of(own), stand_ins.unflattened(model)
    routes = _routes(model)
    splits = _splits(model, routes)
    if per_head:
        is_open = (x for x in routes.values() if router.rule_for(x.param)[0] in (None, MUON, AUTO))
        known, unknown = _projections([*is_open])
        for route in (*known, *unknown):
            splits.pop(_glob(route), None)
        splits |= {_glob(x): _split_of(x) for x in unknown if known}
    if router.function:
        return functools.partial(_own_or_split, router.function, splits)
    first = {x: splits.get(x, rule) if rule == "muon" else rule for x, rule in router.rules}
    first.pop(NO_RULES, None)  # A run of this factory always had rules.
    return first | {name: x for name, x in splits.items() if name not in first}


def _own_or_split(
    own: Callable[..., Any], splits: dict[str, Matrix], name: str, shape: tuple[int, ...]
) -> Any:
    return own(name, shape) or splits.get(glob.escape(name))


def _routes(model: nn.Module) -> dict[Tensor, Route]:
    """Returns the default routes, even if some of their matrices cannot be told."""
    (params,) = head_sizes.added([model], [routing.describe({"params": model}, 0, {})])
    pairs = zip(params.items(), evidence.read([*params.values()]), strict=True)
    return {x: Router().decide(param, conclusion, None) for (x, param), conclusion in pairs}


def _splits(model: nn.Module, routes: dict[Tensor, Route]) -> dict[str, Matrix]:
    """Returns the matrices that the model declares."""
    found = {x: matrix for module in model.modules() for x, matrix in declared.experts(module)}
    for projection, split in (*declared.gated_projections(model), *declared.fused_attention(model)):
        found |= dict.fromkeys(declared.split_weights(projection), split)
    hidden = {p: x for p, x in routes.items() if not x.param.facts.role}
    return {_glob(x): rule for p, x in hidden.items() if (rule := found.get(p))}


def _projections(routes: Sequence[Route]) -> tuple[list[Route], list[Route]]:
    """Returns those that are split by head, and the rest. Beside any of the first, it warns."""
    params = [route.param for route in routes]
    known, unknown = by_head.split(routes, params)
    if known and unknown:
        problem = by_head.problem(unknown, params)
        warnings.warn(f"Some projections stay whole. {problem}", stacklevel=3)
    return known, unknown


def _split_of(route: Route) -> Matrix:
    rule = spell(route.matrix_view)
    return Matrix(split=rule.split, interleave=rule.interleave)


def _glob(route: Route) -> str:
    return glob.escape(route.param.name)
