"""The `per_head` keyword: gives each head of a query, key or value projection its own matrix."""

import collections
import dataclasses
import itertools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence

from muon_core.matrix import Matrix, View
from muon_core.routing import names, projections, rules
from muon_core.routing.projections import Sizes
from muon_core.routing.records import FROZEN, MUON, Param, Route

_ANY = "dense", "linear"  # The names that Linen and Haiku make up.
_IS_ITSELF = re.compile(r"(attention|attn|a)\d*$")  # Unlike "attn_norm" or "attn_hc".
_NO_ATTENTION = (
    "per_head=True, but Muon found no query, key or value projection. Give it the model itself, or "
    "give those weights the rule Matrix(split=heads). Pass strict_rules=False if this optimizer "
    "holds only part of the model."
)


def apply(
    routes: Sequence[Route],
    params: Sequence[Param],
    masked: Collection[str],
    told: Mapping[int, Matrix],
    strict: bool,
) -> list[Route]:
    """Returns the routes with their projections split.

    Args:
        routes: The routes without the keyword.
        params: The whole model, as far as it can be seen.
        masked: The names of the rest.
        told: The `Matrix` rules of the user, which win, by the `id` of their parameters.
        strict: Whether the model must have attention.

    Raises:
        ValueError: If the heads of a projection cannot be told, or there is none.
    """
    known, unknown = split(routes, params, masked)
    trained = [x for x in unknown if x.param.trainable and id(x.param) not in told]
    is_seen = told or any(param.facts.heads is not None for param in params)
    if trained or (strict and not (is_seen or _find([*map(_path, params), *masked]))):
        raise ValueError(problem(trained, params))
    _point_out_axes([*(x for x in known if x.per_head), *unknown], told)
    idle = [Route(route.param, FROZEN, "not trainable", unreadable=True) for route in unknown]
    done = {id(route.param): route for route in (*known, *idle) if id(route.param) not in told}
    return [done.get(id(route.param), route) for route in routes]


def split(
    routes: Sequence[Route], params: Sequence[Param], masked: Collection[str] = ()
) -> tuple[list[Route], list[Route]]:
    """Returns the projections among `routes`: those split by head, and those that cannot be."""
    found = _find([*map(_path, params), *masked])
    values = collections.defaultdict(set)  # The sizes that each module's output projection shows.
    for route in routes:
        outer, word = _layer(_path(route.param))
        if route.view and len(route.view.inputs) > 1 and projections.is_output(word):
            values[outer].add(route.view.shape[route.view.inputs[-1]])

    known, unknown = [], []
    for route in routes:
        heads, path = route.param.facts.heads, _path(route.param)
        if route.rule != MUON or not route.view or (heads is None and path not in found):
            continue
        sizes = heads or _by_axes(route, found.get(path, ""), values[_layer(path)[0]])
        if view := _cut(route.view, sizes):
            reason, is_new = f"{route.reason}, by head", view != route.view
            known.append(dataclasses.replace(route, view=view, reason=reason, per_head=is_new))
        else:
            unknown.append(route)
    return known, unknown


def problem(unknown: Sequence[Route], params: Collection[Param]) -> str:
    """Says which projections' heads cannot be told, and gives the rules that would tell them."""
    if not unknown:
        return _NO_ATTENTION
    wanted = {x.param.name: _assumed(x) or Matrix() for x in unknown}
    globs = rules.condense(wanted, [name for param in params for name in param.spellings])
    routes = {x.param.name: x for x in unknown}
    lines = [f"{glob!r}: {_advice(routes[name])}" for glob, (_, name) in globs.items()]
    more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
    return (
        f"per_head=True, but Muon cannot tell the heads of {_path(unknown[0].param)!r}{more}. In "
        "these rules, write how many heads each weight holds, counting those of a fused query, key "
        "and value together, or list their sizes. Matrix() keeps a weight whole:\n\nrules = {\n    "
        + "\n    ".join(lines)
        + "\n}"
    )


def _assumed(route: Route) -> Matrix | None:
    """Returns the axes of a weight that no known layer holds, which may be the other way round."""
    view = route.matrix_view
    is_assumed = route.layer is None and len(view.inputs) == len(view.outputs) == 1
    return Matrix(view.inputs[0], view.outputs[0]) if is_assumed else None


def _advice(route: Route) -> str:
    view = route.matrix_view
    if not _assumed(route):
        return f"Matrix(split=heads),  # {view.fan_out} outputs"
    first, last = sorted(view.inputs + view.outputs)
    return (
        f"Matrix(*axes, split=heads),  # axes = ({first}, {last}) for x @ W with "
        f"{view.shape[last]} outputs, or ({last}, {first}) for x @ W.T with {view.shape[first]}"
    )


def _find(paths: Collection[str]) -> dict[str, str]:
    """Finds the projections by their names, each with the parts that it holds.

    In attention whose layers have no telling names, all but the output may be one, and hold "".
    """
    modules = collections.defaultdict[tuple[str, ...], dict[str, str]](dict)
    for path in paths:
        outer, word = _layer(path)
        is_first_factor = names.adapted(path) is not None and re.search("(?i)lora_a", path)
        if not is_first_factor:
            modules[outer][path] = word
    found, explained = dict[str, str](), set[tuple[str, ...]]()
    for outer, words in sorted(modules.items(), key=lambda item: -len(item[0])):
        is_attention = any(map(projections.ATTENTION.search, outer[-1:]))
        if held := projections.among({*words.values()}, is_attention):
            found |= {path: held[word] for path, word in words.items() if word in held}
            explained.update(outer[:n] for n in range(len(outer) + 1))
        elif is_attention and _IS_ITSELF.search(outer[-1]) and outer not in explained:
            rest = (
                x for x, word in words.items() if word in _ANY or not projections.is_output(word)
            )
            found |= dict.fromkeys(rest, "")
    return found


def _point_out_axes(routes: Sequence[Route], told: Mapping[int, Matrix]) -> None:
    """A rule that was written for the axes, as by `trace`, also keeps the heads together."""
    ruled = ((route, told.get(id(route.param), Matrix())) for route in routes)
    if whole := [(x, rule) for x, rule in ruled if rule.inputs is not None and rule.split == 1]:
        route, rule = whole[0]
        count = len(route.matrix_view.split) if route.per_head else "heads"
        more = f" The same goes for {len(whole) - 1} more." if len(whole) > 1 else ""
        warnings.warn(
            f"per_head=True, but {route.param.name!r} stays whole, as its rule {rule} says. "
            f"Add split={count} to that rule, or split=[{route.matrix_view.fan_out}] if its "
            f"matrices are as you want them.{more}",
            stacklevel=2,
        )


def _path(param: Param) -> str:
    return param.facts.path or param.name


def _layer(path: str) -> tuple[tuple[str, ...], str]:
    """Returns the modules around the layer that a weight is or adapts, and that layer's name."""
    path = names.without_adapter(path)
    found = names.words(names.adapted(path) or path)
    return found.outer, found.layer


def _by_axes(route: Route, held: str, values: Collection[int]) -> Sizes:
    """Reads a kernel whose outputs have several axes, of which the last lies within a head."""
    view, labels = route.matrix_view, route.param.facts.axes
    *counts, size = view.sizes(view.outputs)
    label = labels[view.outputs[-1]] if labels else None
    if not (held and counts) or re.search("heads|group|qkv|joined", label or ""):
        return ()
    if len(held) == 1 or size in values:
        return (size,)
    if len(values) == 1 and re.search("kv_(b|up)", _path(route.param)) and size > min(values):
        return size - min(values), min(values)  # Latent attention's key and value.
    # The last axis may as well hold all heads of a part, or all parts of a head.
    others = {*range(len(view.shape))} - {*view.inputs, view.outputs[-1], *(route.stacked or ())}
    counts = [view.shape[axis] for axis in others]
    has_both = len(counts) > 1 and len(held) in counts
    return (size,) if has_both and not values else ()


def _cut(view: View, sizes: Sizes) -> View | None:
    """Repeats the sizes over the outputs. No head may lie across a split that is known."""
    if not sizes or view.fan_out % sum(sizes):
        return None
    blocks = sizes * (view.fan_out // sum(sizes))
    if not {*itertools.accumulate(view.split * view.interleave)} <= {*itertools.accumulate(blocks)}:
        return None
    return dataclasses.replace(view, split=blocks, interleave=1)
