"""The forms in which users write rules, and the rules that we write for them."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from muon_core.errors import bad_value
from muon_core.matrix import Matrix, View
from muon_core.routing import globs
from muon_core.routing.records import ADAMW, AUTO, FROZEN, MUON

Rule = str | Matrix
Rules = Mapping[str, Any] | Callable[[str, tuple[int, ...]], Any]

_FIELDS = {field.name for field in dataclasses.fields(Matrix)}


def parse(what: str, rule: Any) -> Rule:
    """Returns a rule from any of its spellings. `what` names it in an error."""
    if isinstance(rule, Matrix) or (isinstance(rule, str) and rule in (MUON, ADAMW, FROZEN, AUTO)):
        return rule
    if hasattr(rule, "reduction_axis"):  # Optax's MuonDimensionNumbers.
        return Matrix(rule.reduction_axis, rule.output_axis)
    if isinstance(rule, Mapping) and rule and set(rule) <= _FIELDS:
        try:
            return Matrix(**rule)
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None
    wanted = "'muon', 'adamw', 'frozen', 'auto', a Matrix, or a dict of its inputs, outputs, split"
    raise bad_value(what, rule, f"{wanted} and interleave")


def check_function(function: Callable[..., Any]) -> None:
    """Raises unless a function can be called as `rules` is."""
    try:
        inspect.signature(function).bind("name", ())
    except TypeError:
        wanted = "a function of a name and a shape. Call a function of the whole tree yourself"
        raise bad_value("rules", function, wanted) from None


def spell(view: View) -> Matrix:
    """Returns the rule that gives a view."""
    inputs, outputs = (side[0] if len(side) == 1 else side for side in (view.inputs, view.outputs))
    is_even = len(set(view.split)) == 1 and view.interleave == 1
    return Matrix(inputs, outputs, len(view.split) if is_even else view.split, view.interleave)


def condense(wanted: Mapping[str, Rule], names: Iterable[str]) -> dict[str, tuple[Rule, str]]:
    """Writes a rule for each of some names in few globs, which match none of the other `names`.

    Returns:
        For each glob, its rule and the first name that it stands for.
    """
    choices = {name: _globs_for(name) for name in wanted}
    candidates = list(dict.fromkeys(itertools.chain(*choices.values())))
    index, given = globs.Globs(candidates), {glob: set[Rule | None]() for glob in candidates}
    for name in names:
        for position in index.matching(name):
            given[candidates[position]].add(wanted.get(name))
    found: dict[str, tuple[Rule, str]] = {}
    for name, rule in wanted.items():
        glob = next((glob for glob in choices[name] if given[glob] == {rule}), choices[name][-1])
        found.setdefault(glob, (rule, name))
    return found


def _globs_for(name: str) -> list[str]:
    """Lists the globs that could stand for a name, the widest first."""
    exact = globs.escape(name)
    return [re.sub(r"(?<![^./_])\d+(?=[./])", "*", exact), exact]
