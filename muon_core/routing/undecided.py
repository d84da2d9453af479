"""The error for parameters whose matrices cannot be told, with the likeliest rules for them."""

import dataclasses
from collections.abc import Collection, Sequence

from muon_core.matrix import Matrix, View
from muon_core.routing import evidence, layouts, names, rules
from muon_core.routing.records import ADAMW, MUON, Conclusion, Param, Route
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
    for i, route in enumerate(routes):
        conclusion = conclusions[i] if conclusions else Conclusion()
        if is_undecided(route):
            wanted[route.param.name] = _suggestion(route.param, conclusion)
        elif route.automatic and route.rule == MUON and conclusion.stacked and not route.stacked:
            # It is in the same stack, and only looked like something else.
            wanted[route.param.name] = _suggestion(route.param, conclusion)

    shapes = {param.name: param.shape for param in params}
    found = rules.condense(wanted, [name for param in params for name in param.spellings])
    entries = [f"{glob!r}: {rule!r}," for glob, (rule, _) in found.items()]
    if len(entries) <= _MOST_LINES:
        comments = (_comment(shapes[name], rule) for rule, name in found.values())
        lines = [f"{entry}  # {comment}" for entry, comment in zip(entries, comments, strict=True)]
    else:
        width = -(-len(entries) // _MOST_LINES)
        lines = [" ".join(entries[i : i + width]) for i in range(0, len(entries), width)]

    first = routes[open_[0]].param.name
    more = f" and {len(open_) - 1} more" if len(open_) > 1 else ""
    scan = "" if axis is None else f"If axis {axis} holds scanned layers, pass scan_axis={axis}. "
    return ValueError(
        f"Muon cannot tell which axes of {first!r}{more} are matrices. {scan}These rules give the "
        "likeliest reading. Check it, correct any axes, give 'adamw' to what is no matrix, and put "
        "them before any rules of your own:\n\nrules = {\n    " + "\n    ".join(lines) + "\n}"
    )


def _likeliest_scan(
    params: Sequence[Param], open_: Sequence[int], masked: Collection[str]
) -> tuple[int | None, list[Conclusion]]:
    """Returns the `scan_axis` that explains the most in the fewest layers, and its conclusions."""
    best: tuple[tuple[int, int], int | None, list[Conclusion]] = (0, 0), None, []
    for axis in (0, 1) if any(params[i].facts.stacked is None for i in open_) else ():
        conclusions = evidence.read(params, masked, axis)
        explained = [i for i in open_ if conclusions[i].stacked and conclusions[i].layout]
        depths = {params[i].shape[axis] for i in explained}
        if (score := (len(explained), -sum(depths))) > best[0] and len(explained) > 1:
            best = score, axis, conclusions
    return best[1:]


def _suggestion(param: Param, conclusion: Conclusion) -> Rule:
    if conclusion.role and conclusion.stacked:
        return ADAMW
    if conclusion.layout:
        split = conclusion.split or Matrix()
        return dataclasses.replace(
            conclusion.layout, split=split.split, interleave=split.interleave
        )
    last, word = len(param.shape) - 1, names.words(param.name).layer
    window = param.shape[:-2] if param.inputs_first else param.shape[2:]
    is_square = len(window) > 1 and len(set(window)) == 1 and window[0] in (3, 5, 7)
    if is_square or "conv" in word:
        is_scanned = param.inputs_first and last == 4 and "3d" not in word
        axes = tuple(range(is_scanned, last + 1))
        return Matrix(axes[:-1], last) if param.inputs_first else Matrix(axes[1:], 0)
    if not param.inputs_first:
        return Matrix(last, last - 1)
    is_widest_first = last == 2 and param.shape[0] > max(param.shape[1:])  # Few stacks are.
    if layouts.QKV.fullmatch(word) or is_widest_first:
        return Matrix(last - 2, (last - 1, last))
    has_heads = layouts.ATTENTION_OUT.fullmatch(word)
    return Matrix((last - 2, last - 1) if has_heads else last - 1, last)


def _comment(shape: tuple[int, ...], rule: Rule) -> str:
    if not isinstance(rule, Matrix):
        return f"{shape} is no matrix"
    count, rows, columns = View.of("", shape, rule).matrices[0]
    return f"{shape} is {count} of {rows} outputs x {columns} inputs"
