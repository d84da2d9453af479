"""What a Hugging Face model says of its parameters, written out as rules."""

import functools
import glob
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from muon_core.routing import Router, Rules
from muon_torch import Matrix
from muon_torch.describe import declared
from muon_torch.describe.attention import attention_layers, read_projections
from muon_torch.placement import stand_ins
from muon_torch.private import clean_name

Rule = str | Matrix


def rules(model: nn.Module, *, per_head: bool = False) -> dict[str, Rule]:
    """Returns the routing rules of a `transformers` model, with or without PEFT adapters.

    Fused projections are split into the matrices that they hold, and each expert is a matrix of
    its own. Embeddings, heads, routers and the adapters on them go to AdamW. `Muon` finds all that
    by itself, so call this only for `per_head`, or to edit the rules.

    Args:
        model: The model.
        per_head: Orthogonalize each head of the query, key and value projections on its own.

    Returns:
        A rule for each exact parameter name, for `Muon(model, rules=...)` and `explain`.

    Raises:
        ValueError: If `per_head` is set and no attention layer has a known layout.
    """
    model = stand_ins.unflattened(model)
    found: dict[Tensor, Rule] = {}
    for module in model.modules():
        found.update({p: matrix or "adamw" for p, matrix in declared.experts(module)})
        if isinstance(rates := getattr(module, "A_log", None), nn.Parameter):
            found[rates] = "adamw"  # A state-space layer's decay rates, which only look like a map.
    for projection, split in (*declared.gated_projections(model), *_attention(model, per_head)):
        found.update(dict.fromkeys(declared.split_weights(projection), split))
    for module, _ in declared.outer_layers(model):
        found.update({p: "adamw" for p in module.parameters() if p.ndim > 1})
    return {
        glob.escape(clean_name(name)): found[parameter]
        for name, parameter in model.named_parameters()
        if parameter in found
    }


def with_splits(model: nn.Module, own: Rules | None, per_head: bool) -> Rules:
    """Returns the user's rules, followed by the model's splits.

    As rules, the splits also hold for a checkpoint that does not record its own. A "muon"
    for one name, as from `saved_rules`, keeps its split.
    """
    router = Router.of(own)
    splits = {k: x for k, x in rules(model, per_head=per_head).items() if isinstance(x, Matrix)}
    if router.function:
        return functools.partial(_own_or_split, router.function, splits)
    first = {x: splits.get(x, rule) if rule == "muon" else rule for x, rule in router.rules}
    return first | {name: x for name, x in splits.items() if name not in first}


def _own_or_split(
    own: Callable[..., Any], splits: dict[str, Matrix], name: str, shape: tuple[int, ...]
) -> Any:
    return own(name, shape) or splits.get(glob.escape(name))


def _attention(model: nn.Module, per_head: bool) -> Iterator[tuple[nn.Module, Matrix]]:
    """Yields the attention projections that are split, into parts or into heads."""
    layouts = {layer: read_projections(layer) for layer in attention_layers(model).values()}
    unknown = sorted({type(layer).__name__ for layer, layout in layouts.items() if not layout})
    problem = f"per_head=True, but the heads of {', '.join(unknown) or type(model).__name__}"
    remedy = "Give their projections rules of your own, such as Matrix(split=heads)."
    if per_head and not any(layouts.values()):
        raise ValueError(f"{problem} were not found. {remedy}")
    if per_head and unknown:
        warnings.warn(f"{problem} were not found and stay whole. {remedy}", stacklevel=3)
    for layer, layout in layouts.items():
        if layout is not None:
            for name, split in (layout.heads if per_head else layout.parts).items():
                yield layer.get_submodule(name), split
