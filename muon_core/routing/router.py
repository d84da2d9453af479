"""From the user's rules, and what the evidence says of a parameter, to its route."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from muon_core.errors import FLOAT_DTYPES, bad_value, check_array
from muon_core.matrix import Matrix, View
from muon_core.options import check_flag
from muon_core.routing import evidence, factors, names, per_head, undecided
from muon_core.routing.globs import Globs
from muon_core.routing.records import ADAMW, AUTO, FROZEN, MUON, Facts, Param, Route
from muon_core.routing.rules import Rule, check_function, parse

NO_MATRIX = (
    "Muon found no matrix to train, so every parameter gets AdamW. Print explain(...) to see why, "
    "and name the matrices in rules."
)
NO_ELEMENTS = (
    "Muon would do nothing, because no parameter has any elements. They look like the placeholders "
    "that a sharding wrapper leaves. Build the optimizer from the model's real parameters."
)


@dataclasses.dataclass(frozen=True)
class Router:
    """The keywords that concern single parameters, validated and hashable.

    Attributes:
        rules: The globs of `rules`, each with its rule.
        no_decay: The globs of `no_decay`.
        strict: The `strict_rules` keyword.
        function: `rules`, if that is a function.
        lr_scale: The globs of `lr_scale`, each with its factor.
        decay_scale: The same for `weight_decay_scale`.
        scan_axis: The keyword of that name.
        outer: For a parameter group's router, the optimizer's, which comes after it.
        per_head: The keyword of that name.
    """

    rules: tuple[tuple[str, Rule], ...] = ()
    no_decay: tuple[str, ...] | None = None
    strict: bool = True
    function: Callable[[str, tuple[int, ...]], Any] | None = None
    lr_scale: tuple[tuple[str, factors.Factor], ...] = ()
    decay_scale: tuple[tuple[str, factors.Factor], ...] = ()
    scan_axis: int | None = None
    outer: "Router | None" = None
    per_head: bool = False

    @classmethod
    def of(
        cls,
        rules: Any = None,
        no_decay: Any = None,
        strict: bool = True,
        lr_scale: Any = None,
        weight_decay_scale: Any = None,
        scan_axis: Any = None,
        per_head: bool = False,
    ) -> "Router":
        """Validates the keywords as a user gave them."""
        function = rules if callable(rules) and not isinstance(rules, Mapping) else None
        if function:
            check_function(function)
        rules = {} if rules is None or function else rules
        if not (isinstance(rules, Mapping) and all(isinstance(glob, str) for glob in rules)):
            raise bad_value("rules", rules, "a dict from globs to rules, or a function")
        parsed = tuple((glob, parse(f"rules[{glob!r}]", rule)) for glob, rule in rules.items())
        globs = [no_decay] if isinstance(no_decay, str) else no_decay
        if globs is not None:
            globs = tuple(globs) if isinstance(globs, Iterable) else (globs,)
            if isinstance(no_decay, Mapping) or not all(isinstance(glob, str) for glob in globs):
                raise bad_value("no_decay", no_decay, "a list of globs, or None")
        check_flag("strict_rules", strict)
        check_flag("per_head", per_head)
        if not (scan_axis is None or (type(scan_axis) is int and scan_axis >= 0)):
            raise bad_value("scan_axis", scan_axis, "the number of an axis, counted from 0")
        rates = factors.parse("lr_scale", lr_scale)
        decays = factors.parse("weight_decay_scale", weight_decay_scale)
        return cls(parsed, globs, strict, function, rates, decays, scan_axis, None, per_head)

    def check_globs(self, known: Collection[str]) -> None:
        """Raises if the rules are strict and a glob matches none of the `known` names."""
        for option, globs in self._globs.items() if self.strict else ():
            globs.check(option, known)

    def check_ends(self, routes: Iterable[Route]) -> None:
        """Raises if only its place makes a layer a head, and this may be a part of a model."""
        for param in (route.param for route in routes if route.reason == names.LAST):
            # torch.distributed.pipelining builds its stages from this class.
            is_part = not self.strict or "InterpreterModule" in param.facts.modules
            if is_part and self.rule_for(param)[0] is None:
                raise ValueError(
                    f"Muon cannot tell whether {param.name!r} is a head: it ends these parameters, "
                    "but they may be one stage of a larger model. Pass the rules that trace gives "
                    f"for the whole model. Or add {{{param.name!r}: 'adamw'}} to rules if it is a "
                    "head, and 'muon' if a later stage reads it."
                )

    def route(
        self, params: Sequence[Param], use_muon: bool | None = None, masked: Collection[str] = ()
    ) -> list[Route]:
        """Routes a whole model, of which the parameters named in `masked` cannot be seen."""
        (routes,) = route_groups([(self, params, use_muon)], masked=masked)
        return routes

    def rule_for(self, param: Param) -> tuple[Rule | None, str]:
        """Returns the user's rule for a parameter, if there is one, and words that cite it."""
        if self.function:
            for name in param.facts.path or param.name, *param.aliases:
                if (rule := self.function(name, param.shape)) is not None:
                    return parse(f"rules({name!r}, {param.shape})", rule), "the rules function"
            return AUTO, ""
        if (index := self._globs["rules"].first(param.spellings)) is not None:
            glob, rule = self.rules[index]
            return rule, f"rule {glob!r}"
        return self.outer.rule_for(param) if self.outer else (None, "")

    def decide(self, param: Param, conclusion: Facts, use_muon: bool | None) -> Route:
        """Routes one parameter. `use_muon` takes the place of the defaults, if it is not None."""
        given, cited = self.rule_for(param)
        if given == FROZEN:
            return Route(param, FROZEN, cited)
        if 0 in param.shape:
            return Route(param, FROZEN, "no elements")
        if not param.trainable and param.dtype not in FLOAT_DTYPES:
            return Route(param, FROZEN, "not trainable", unreadable=True)
        check_array(f"Parameter {param.name!r}", param.dtype)
        if use_muon and given == ADAMW:
            raise ValueError(
                f"{param.name!r} was handed to Muon, but {cited} says 'adamw'. Remove the rule, or "
                "hand the parameter to AdamW."
            )

        automatic = use_muon is None and given in (None, AUTO)
        view = _view(param, given, conclusion.layout, conclusion.split)
        if automatic:
            rule, reason = _default(param, conclusion, view)
        elif use_muon is not None:
            rule, reason = MUON if use_muon else ADAMW, f"use_muon={use_muon}"
        else:
            rule, reason = ADAMW if given == ADAMW else MUON, cited
        if rule == MUON and view is None and not param.trainable:
            return Route(param, FROZEN, "not trainable", unreadable=True)
        if rule == MUON and len(param.shape) < 2:
            raise ValueError(
                f"{param.name!r} has shape {param.shape}, so it is no matrix, but it was sent to "
                "Muon. Send it to AdamW."
            )

        exempt = self._is_exempt(param)
        if exempt is None:
            exempt = conclusion.undecayed or len(param.shape) < 2
        has_own_axes = isinstance(given, Matrix) and given.inputs is not None
        stacked = conclusion.stacked or ()
        layers = param, stacked, view if rule == MUON else None
        return Route(
            *(param, rule, reason, not exempt, view, automatic),
            lr_scale=self._factor("lr_scale", *layers),
            decay_scale=self._factor("weight_decay_scale", *layers),
            stacked=None if has_own_axes or conclusion.layout is None else stacked,
            matrix_given=isinstance(given, Matrix),
        )

    @functools.cached_property
    def _globs(self) -> dict[str, Globs]:
        return {
            "rules": Globs(glob for glob, _ in self.rules),
            "no_decay": Globs(self.no_decay or ()),
            "lr_scale": Globs(glob for glob, _ in self.lr_scale),
            "weight_decay_scale": Globs(glob for glob, _ in self.decay_scale),
        }

    def _is_exempt(self, param: Param) -> bool | None:
        """Says what `no_decay` says, or None if it was not given."""
        if self.no_decay is None:
            return self.outer._is_exempt(param) if self.outer else None
        return self._globs["no_decay"].first(param.spellings) is not None

    def _factor(self, option: str, param: Param, *layers: Any) -> factors.Factor:
        if self.outer:
            return self.outer._factor(option, param, *layers)
        index = self._globs[option].first(param.spellings)
        pairs = self.lr_scale if option == "lr_scale" else self.decay_scale
        return 1.0 if index is None else factors.placed(option, pairs[index][1], param, *layers)


def route_groups(
    groups: Sequence[tuple[Router, Sequence[Param], bool | None]],
    known: Sequence[Param] = (),
    masked: Collection[str] = (),
) -> list[list[Route]]:
    """Routes the parameters of several groups as one model.

    Args:
        groups: Each group's router, parameters and `use_muon`.
        known: Other parameters of the model, which only serve as evidence.
        masked: The names of its parameters that cannot be seen.

    Raises:
        ValueError: If the matrices of a parameter for Muon cannot be told, or its heads.
    """
    params = [*(param for _, group, _ in groups for param in group), *known]
    scan_axis = groups[0][0].scan_axis
    conclusions = iter(evidence.read(params, masked, scan_axis))
    routed = [
        [_route(router, param, next(conclusions), use_muon) for param in group]
        for router, group, use_muon in groups
    ]
    routes = [route for group in routed for route in group]
    if any(map(undecided.is_undecided, routes)):
        raise undecided.error(routes, params, masked, scan_axis)
    for (router, _, _), group in zip(groups, routed, strict=True):
        router.check_ends(group)
    if not (routes and (first := groups[0][0]).per_head):
        return routed
    ruled = [(router, x) for router, some, _ in (*groups, (first, known, None)) for x in some]
    told = {id(x): rule for own, x in ruled if isinstance(rule := own.rule_for(x)[0], Matrix)}
    done = iter(per_head.apply(routes, params, masked, told, first.strict))
    return [[next(done) for _ in group] for group in routed]


def warning_for(routes: Collection[Route]) -> str | None:
    """Returns a warning if the defaults found no matrix.

    Raises:
        ValueError: If there is nothing to train. A lone parameter may be part of a larger model.
    """
    if routes and all(0 in route.param.shape for route in routes):
        if len(routes) > 1:
            raise ValueError(NO_ELEMENTS)
        return NO_ELEMENTS
    live = [route for route in routes if route.param.trainable]
    has_none = any(r.automatic for r in live) and not any(r.rule == MUON for r in live)
    return NO_MATRIX if has_none else None


def _route(router: Router, param: Param, conclusion: Facts, use_muon: bool | None) -> Route:
    route = router.decide(param, conclusion, use_muon)
    return dataclasses.replace(route, layer=conclusion.layer, layout=conclusion.layout)


def _view(
    param: Param, given: Rule | None, layout: Matrix | None, split: Matrix | None
) -> View | None:
    matrix = given if isinstance(given, Matrix) else split or Matrix()
    if matrix.inputs is None:
        if layout is None:
            return None
        matrix = dataclasses.replace(matrix, inputs=layout.inputs, outputs=layout.outputs)
    try:
        return View.of(param.name, param.shape, matrix)
    except ValueError:
        if isinstance(given, Matrix) or split is None:
            raise
        return _view(param, given, layout, None)  # It only has the name of a fused layer.


def _default(param: Param, conclusion: Facts, view: View | None) -> tuple[str, str]:
    if conclusion.role:
        return ADAMW, f"{conclusion.role}, tied" if param.aliases else conclusion.role
    if param.facts.unnamed:
        return MUON, "a matrix with no name"
    if len(param.shape) < 2:
        return ADAMW, "fewer than two axes"
    sides = [side for _, *sides in view.matrices for side in sides] if view else []
    if math.prod(param.shape) == max(param.shape) or 1 in sides:
        return ADAMW, "a side of 1"
    assumed = "(in, out)" if view and view.inputs < view.outputs else "(out, in)"
    scanned = f", scanned on axis {conclusion.stacked[0]}" if conclusion.stacked else ""
    return MUON, (conclusion.layer or f"unrecognised, read as {assumed}") + scanned
