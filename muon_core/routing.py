"""Which rule each parameter gets."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from muon_core import names
from muon_core.errors import FLOAT_DTYPES, bad_value, check_array
from muon_core.matrix import Matrix, View
from muon_core.options import HALF_DTYPES, Options, check_flag, working_dtype

Rules = Mapping[str, str | Matrix]

MUON, ADAMW, FROZEN = "muon", "adamw", "frozen"
IN_OUT, OUT_IN = Matrix(inputs=0, outputs=1), Matrix(inputs=1, outputs=0)

NO_MATRIX = (
    "Muon found no matrix to train, so every parameter gets AdamW. Print explain(...) to see why, "
    "and name the matrices in rules."
)


@dataclasses.dataclass(frozen=True)
class Param:
    """What a twin knows of one parameter.

    Attributes:
        name: Its dotted name.
        shape: Its global shape.
        dtype: The name of its type.
        layout: Its layer's usual layout, or None if the evidence cannot decide.
        layer: The kind of layer, or None if it is not recognised.
        role: Why its layer's type keeps it from Muon, if it does.
        inputs_first: Whether its framework would store (in, out).
        aliases: The other names of a tied parameter.
        trainable: False if it gets no gradient for now.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: Matrix | None = None
    layer: str | None = None
    role: str | None = None
    inputs_first: bool = False
    aliases: tuple[str, ...] = ()
    trainable: bool = True


@dataclasses.dataclass(frozen=True)
class Route:
    """What happens to one parameter.

    Attributes:
        param: The parameter.
        rule: "muon", "adamw" or "frozen".
        reason: Why, in words.
        decay: Whether weight decay applies.
        view: Its matrices. Muon always has them, and the other rules where the layout is known.
        automatic: Whether the defaults chose the rule.
    """

    param: Param
    rule: str
    reason: str
    decay: bool = False
    view: View | None = None
    automatic: bool = False

    @property
    def matrix_view(self) -> View:
        """The view of a parameter that must have one."""
        assert self.view is not None, self.param.name
        return self.view

    def state(self, options: Options) -> dict[str, tuple[tuple[int, ...], str]]:
        """Returns the shape and dtype of each array of this parameter's state, by slot."""
        shape, dtype = self.param.shape, working_dtype(self.param.dtype)
        if self.rule == FROZEN:
            return {}
        if self.rule == ADAMW:
            slots = {"adam_mu": (shape, dtype), "adam_nu": (shape, dtype)}
        else:
            name = f"the dtype of {self.param.name!r}"
            options.check_reproducible(name, self.param.dtype, "float32")
            slots = {"momentum": (shape, options.momentum_dtype or dtype)}
            if options.normuon:
                slots["normuon"] = self.matrix_view.neuron_shape, dtype
        if options.master_weights and self.param.dtype in HALF_DTYPES:
            slots["master"] = shape, dtype
        return slots


@dataclasses.dataclass(frozen=True)
class Router:
    """The `rules`, `no_decay` and `strict_rules` options, validated and hashable."""

    rules: tuple[tuple[str, str | Matrix], ...] = ()
    no_decay: tuple[str, ...] | None = None
    strict: bool = True

    @classmethod
    def of(cls, rules: Any = None, no_decay: Any = None, strict: bool = True) -> "Router":
        """Validates the options as a user gave them."""
        rules = {} if rules is None else rules
        if not (isinstance(rules, Mapping) and all(isinstance(glob, str) for glob in rules)):
            raise bad_value("rules", rules, "a dict from globs to rules")
        for glob, rule in rules.items():
            if not (isinstance(rule, Matrix) or rule in (MUON, ADAMW, FROZEN)):
                raise bad_value(f"rules[{glob!r}]", rule, "'muon', 'adamw', 'frozen' or a Matrix")
        globs = [no_decay] if isinstance(no_decay, str) else no_decay
        if globs is not None:
            globs = tuple(globs) if isinstance(globs, Iterable) else (globs,)
            if isinstance(no_decay, Mapping) or not all(isinstance(glob, str) for glob in globs):
                raise bad_value("no_decay", no_decay, "a list of globs, or None")
        check_flag("strict_rules", strict)
        return cls(tuple(rules.items()), globs, strict)

    def check_globs(self, known: Sequence[str]) -> None:
        """Raises if the rules are strict and a glob matches none of the `known` names."""
        if self.strict:
            names.check_globs("rules", (glob for glob, _ in self.rules), known)
            names.check_globs("no_decay", self.no_decay or (), known)

    def route(self, params: Sequence[Param], use_muon: bool | None = None) -> list[Route]:
        """Routes `params`. `use_muon` takes the place of the defaults, if it is not None."""
        shapes = {name: p.shape for p in params for name in (p.name, *p.aliases)}
        routes = [self._route(param, shapes, use_muon) for param in params]
        if undecided := [r.param for r in routes if r.rule == MUON and r.view is None]:
            raise _undecided(undecided)
        return routes

    def _route(
        self, param: Param, shapes: Mapping[str, tuple[int, ...]], use_muon: bool | None
    ) -> Route:
        spellings = (param.name, *param.aliases)
        glob, given = next(((g, r) for g, r in self.rules if names.matches(g, spellings)), ("", ""))
        if given == FROZEN:
            return Route(param, FROZEN, f"rule {glob!r}")
        if 0 in param.shape:
            return Route(param, FROZEN, "no elements")
        if not param.trainable and param.dtype not in FLOAT_DTYPES:
            return Route(param, FROZEN, "not trainable")
        check_array(f"Parameter {param.name!r}", param.dtype)

        role = param.role or next(filter(None, (names.role(n, shapes) for n in spellings)), None)
        if self.no_decay is None:
            decay = role not in (names.BIAS, names.GAIN) and len(param.shape) > 1
        else:
            decay = not any(names.matches(g, spellings) for g in self.no_decay)

        view = _view(param, given if isinstance(given, Matrix) else Matrix())
        if use_muon and given == ADAMW:
            raise ValueError(
                f"{param.name!r} was handed to Muon, but the rule {glob!r} says 'adamw'. Remove "
                "the rule, or hand the parameter to AdamW."
            )
        if use_muon is not None:
            rule, reason = MUON if use_muon else ADAMW, f"use_muon={use_muon}"
        elif given:
            rule, reason = ADAMW if given == ADAMW else MUON, f"rule {glob!r}"
        else:
            rule, reason = _default(param, role, view)
        if rule == MUON and view is None and not param.trainable:
            return Route(param, FROZEN, "not trainable")
        if rule == MUON and len(param.shape) < 2:
            raise ValueError(
                f"{param.name!r} has shape {param.shape}, so it is no matrix, but it was sent to "
                "Muon. Send it to AdamW."
            )
        return Route(param, rule, reason, decay, view, use_muon is None and not given)


def finds_no_matrix(routes: Iterable[Route]) -> bool:
    """Says whether the defaults were asked for matrices and Muon has none to train."""
    live = [route for route in routes if route.param.trainable]
    return any(r.automatic for r in live) and not any(r.rule == MUON for r in live)


def _view(param: Param, matrix: Matrix) -> View | None:
    if matrix.inputs is None:
        if param.layout is None:
            return None
        matrix = dataclasses.replace(
            matrix, inputs=param.layout.inputs, outputs=param.layout.outputs
        )
    return View.of(param.name, param.shape, matrix)


def _default(param: Param, role: str | None, view: View | None) -> tuple[str, str]:
    if role:
        return ADAMW, f"{role}, tied" if param.aliases else role
    if len(param.shape) < 2:
        return ADAMW, "fewer than two axes"
    if math.prod(param.shape) == max(param.shape) or (view and 1 in (view.fan_out, view.fan_in)):
        return ADAMW, "a side of 1"
    assumed = "(in, out)" if param.inputs_first else "(out, in)"
    return MUON, param.layer or f"unrecognised, read as {assumed}"


def _undecided(params: Sequence[Param]) -> ValueError:
    lines = []
    for param in params:
        key = param.name.replace("[", "[[]")
        lines.append(f"    # {param.name} has shape {param.shape}")
        for matrix, what in _readings(param):
            ((count, rows, columns),) = View.of(param.name, param.shape, matrix).matrices
            lines.append(f"    # {key!r}: {matrix!r},  # {count} of {rows} x {columns}: {what}")
        lines.append(f"    # {key!r}: {ADAMW!r},  # no matrix")
    return ValueError(
        "Names and shapes cannot tell which axes of these parameters are matrices. Uncomment one "
        "rule for each, or write your own:\n\nrules = {\n" + "\n".join(lines) + "\n}"
    )


def _readings(param: Param) -> list[tuple[Matrix, str]]:
    """Lists what a parameter of three or more axes is likely to be."""
    last = len(param.shape) - 1
    after_first, before_last = tuple(range(1, last + 1)), tuple(range(last))
    if not param.inputs_first:
        return [
            (Matrix(last, last - 1), "experts or layers, each (out, in)"),
            (Matrix(last - 1, last), "experts or layers, each (in, out)"),
            (Matrix(after_first, 0), "a convolution"),
        ]
    readings = [(Matrix(last - 1, last), "dense layers or experts, stacked in front")]
    if last == 2:
        return [
            *readings,
            (Matrix(0, 2), "layers scanned on axis 1"),
            (Matrix((0, 1), 2), "a convolution, or attention's output"),
            (Matrix(0, (1, 2)), "attention's query, key or value"),
        ]
    readings.append((Matrix(before_last, last), "a convolution"))
    for scan in 0, 1:
        first, *rest = (axis for axis in range(last + 1) if axis != scan)
        readings += [
            (Matrix(first, tuple(rest)), f"query, key or value, scanned on axis {scan}"),
            (Matrix((first, *rest[:-1]), last), f"attention output or convolution, on axis {scan}"),
        ]
    return readings
