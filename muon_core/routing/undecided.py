"""The error for parameters whose matrices cannot be told, with the ways to tell them."""

import dataclasses
from collections.abc import Collection, Sequence

from muon_core.matrix import Matrix, View
from muon_core.routing import evidence, layouts, names, rules
from muon_core.routing.records import ADAMW, MUON, Facts, Param, Route
from muon_core.routing.rules import Rule

_MOST_LINES = 12


def is_undecided(route: Route) -> bool:
    """Says whether Muon is to train a parameter whose matrices are not known."""
    return route.rule == MUON and route.view is None


def error(
    routes: Sequence[Route], params: Sequence[Param], masked: Collection[str], scan_axis: int | None
) -> ValueError:
    """Returns the error. `params` is the whole model, and starts with those of `routes`."""
    open_ = [i for i, route in enumerate(routes) if is_undecided(route)]
    axis, conclusions = _likeliest_scan(params, open_, masked) if scan_axis is None else (None, [])
    wanted: dict[str, Rule] = {}
    for route, found in zip(routes, conclusions or [Facts()] * len(routes), strict=False):
        # What is in the same stack may only have looked like something else.
        is_missed = route.automatic and route.rule == MUON and found.stacked and not route.stacked
        if is_undecided(route) or is_missed:
            wanted[route.param.name] = _suggestion(route.param, found)

    shapes = {param.name: param.shape for param in params}
    offered = rules.condense(wanted, [name for param in params for name in param.spellings])
    lines = [f"{x!r}: {rule!r},{_comment(shapes[n], rule)}" for x, (rule, n) in offered.items()]
    if len(lines) > _MOST_LINES:
        lines = [" ".join(f"{glob!r}: {rule!r}," for glob, (rule, _) in offered.items())]

    is_jax = any(param.inputs_first or param.facts.stacked is None for param in params)
    trace = "muon_jax.trace(function, params" if is_jax else "muon_torch.trace(model"
    more = f" and {len(open_) - 1} more" if len(open_) > 1 else ""
    scan = "" if axis is None else f"If axis {axis} holds scanned layers, pass scan_axis={axis}. "
    return ValueError(
        f"Muon cannot tell which axes of {routes[open_[0]].param.name!r}{more} are matrices. Pass "
        f"rules={trace}, *inputs), which reads them from a forward pass. {scan}Or start from this "
        "guess: correct any axes, give 'adamw' to what is no matrix, and put it before any rules "
        "of your own.\n\nrules = {\n    " + "\n    ".join(lines) + "\n}"
    )


def _likeliest_scan(
    params: Sequence[Param], open_: Sequence[int], masked: Collection[str]
) -> tuple[int | None, list[Facts]]:
    """Returns the `scan_axis` that explains the most in the fewest layers, and its conclusions."""
    best: tuple[tuple[int, int], int | None, list[Facts]] = (0, 0), None, []
    for axis in (0, 1) if any(params[i].facts.stacked is None for i in open_) else ():
        conclusions = evidence.read(params, masked, axis)
        explained = [i for i in open_ if conclusions[i].stacked and conclusions[i].layout]
        if axis and all(params[i].shape[1] == params[i].shape[2] for i in explained):
            continue  # That is a width.
        depths = {params[i].shape[axis] for i in explained}
        is_shared = sum(bool(found.stacked) for found in conclusions) > 1
        if (score := (len(explained), -sum(depths))) > best[0] and is_shared:
            best = score, axis, conclusions
    return best[1:]


def _suggestion(param: Param, conclusion: Facts) -> Rule:
    if conclusion.role and conclusion.stacked:
        return ADAMW
    if layout := conclusion.layout:
        split = conclusion.split or Matrix()
        return dataclasses.replace(split, inputs=layout.inputs, outputs=layout.outputs)
    axes, word = range(len(param.shape)), names.words(param.name).layer
    if not param.inputs_first:
        return Matrix(axes[1:], 0) if "conv" in word else Matrix(axes[-1], axes[-2])
    if "conv" in word:
        return Matrix(axes[len(axes) == 5 and "3d" not in word : -1], axes[-1])
    if layouts.QKV.fullmatch(word) or param.shape[-3] > max(param.shape[-2:]):  # Few stacks are.
        return Matrix(axes[-3], axes[-2:])
    return Matrix(axes[-3:-1] if layouts.ATTENTION_OUT.fullmatch(word) else axes[-2], axes[-1])


def _comment(shape: tuple[int, ...], rule: Rule) -> str:
    if not isinstance(rule, Matrix):
        return f"  # {shape} is no matrix"
    count, rows, columns = View.of("", shape, rule).matrices[0]
    return f"  # {shape} is {count} of {rows} outputs x {columns} inputs"
