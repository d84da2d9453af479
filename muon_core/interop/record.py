"""What a file, or the optimizer that loads it, says about one parameter."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from muon_core import coefficients
from muon_core.matrix import Matrix, View
from muon_core.options import Options
from muon_core.routing import ADAMW, FROZEN, MUON, Route, Router, names
from muon_core.routing import records as kinds
from muon_core.routing.factors import Factor, times
from muon_core.routing.module_tree import ModuleTree
from muon_core.variants import VARIANTS

JAX, TORCH = "jax", "torch"
WEIGHT = "weight"

# How a layer stores its array. A plain one, such as a table or a bias, is alike everywhere.
LAYERS = DENSE, CONVOLUTION, TRANSPOSED, PLAIN, UNKNOWN = (
    "dense",
    "convolution",
    "transposed_convolution",
    "plain",
    "unknown",
)

# The options that must agree for each rule, beside Muon's coefficients and the variants'.
_BINDING = {
    MUON: ("momentum", "nesterov", "scaling", "eps", "preconditioning"),
    ADAMW: ("adam_b1", "adam_b2", "adam_eps"),
}

# In place of the value of an option that follows a schedule, which no file can hold.
SCHEDULE = "a schedule"

# The shape and the dtype of a tensor.
Spec = tuple[tuple[int, ...], str]


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One parameter of a run.

    Attributes:
        name: Its name in its own framework.
        aliases: The other names of a tied parameter.
        layer: One of `LAYERS`.
        inputs_first: Whether its framework would store (in, out).
        layout: Its layer's input and output axes, where they are known.
        rule: "muon", "adamw" or "frozen".
        view: Its matrices, if the rule is "muon".
        options: The options that give its state a meaning.
        step: The number of steps that it has taken.
        tensors: Its weight and its state, by slot.
        idle: Whether it gets no gradients for now, and so can do without state.
        lr_scale: The factor of its learning rate as its route has it, or None if that is not known.
        decay_scale: The factor of its weight decay, and 0 if it is exempt. It is None if that is
            not known, or if its rule has no decay to scale.
    """

    name: str
    aliases: tuple[str, ...]
    layer: str
    inputs_first: bool
    layout: View | None
    rule: str
    view: View | None
    options: Mapping[str, Any]
    step: int
    tensors: Mapping[str, Spec]
    idle: bool = False
    lr_scale: Factor | None = None
    decay_scale: Factor | None = None

    @classmethod
    def of(
        cls,
        route: Route,
        router: Router,
        options: Options,
        step: int,
        decays: bool = False,
        scheduled: Collection[str] = (),
    ) -> "Record":
        """Describes a parameter of an optimizer.

        `decays` says if its rule has a weight decay, and `scheduled` names the options that follow
        a schedule.
        """
        param, trains = route.param, route.rule != FROZEN
        decays = decays and trains and not (options.hyperball and route.rule == MUON)
        return cls(
            param.name,
            param.aliases,
            layer := _layer(route, router),
            param.inputs_first,
            _layout(route) if layer == DENSE else None,
            route.rule,
            route.view if route.rule == MUON else None,
            _binding_options(route, options, scheduled),
            step,
            {WEIGHT: (param.shape, param.dtype), **route.state(options)},
            idle=not param.trainable,
            lr_scale=route.lr_scale if trains else None,
            decay_scale=times(route.decay, route.decay_scale) if decays else None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape of the weight."""
        return self.tensors[WEIGHT][0]

    @property
    def dtype(self) -> str:
        """The type of the weight."""
        return self.tensors[WEIGHT][1]


@dataclasses.dataclass(frozen=True)
class Run:
    """A whole run, without the values of its tensors.

    Attributes:
        framework: "jax" or "torch".
        records: Its parameters.
        skipped: The number of steps that `skip_nonfinite` has skipped.
        step: The number of steps taken.
    """

    framework: str
    records: tuple[Record, ...]
    skipped: int = 0
    step: int = 0


def refusal(heading: str, problems: Iterable[str], remedy: str) -> ValueError:
    """Returns the error that lists what is wrong."""
    return ValueError("\n  ".join([f"{heading}:", *dict.fromkeys(problems)]) + f"\n{remedy}")


def _layer(route: Route, router: Router) -> str:
    param = route.param
    leaf = param.name.rpartition(".")[2]
    role = names.role(param.name, ModuleTree({param.name: param.shape}))
    is_typed = param.facts.is_lookup or param.facts.role == names.GAIN
    if is_typed or leaf == "embedding" or len(param.shape) < 2:
        return PLAIN
    own = route.layout and View.of(param.name, param.shape, route.layout)
    if route.layer == kinds.TRANSPOSED and not param.inputs_first:
        return TRANSPOSED
    if route.layer == kinds.CONVOLUTION and own and not own.batch:
        return CONVOLUTION
    if route.layer or leaf in ("kernel", "weight") or _has_axes_by_rule(route, router):
        return DENSE
    return PLAIN if role in (names.BIAS, names.GAIN, names.EMBEDDING) else UNKNOWN


def _has_axes_by_rule(route: Route, router: Router) -> bool:
    """Tells the axes that a user gave from those that routing assumes for any 2-D array."""
    if route.view is None or len(route.param.shape) > 2:
        return route.view is not None
    rule, _ = router.rule_for(route.param)
    return isinstance(rule, Matrix) and rule.inputs is not None


def _layout(route: Route) -> View | None:
    """A rule may cut a known layer into other matrices, but cannot change what its axes are."""
    param, view = route.param, route.view
    if route.layer and route.layout:
        return View.of(param.name, param.shape, route.layout)
    return view and View.of(param.name, param.shape, Matrix(view.inputs, view.outputs))


def _binding_options(route: Route, options: Options, scheduled: Collection[str]) -> dict[str, Any]:
    if (rule := route.rule) not in _BINDING:
        return {}
    binding = {name: getattr(options, name) for name in _BINDING[rule]}
    stored = options.stored()
    if rule == ADAMW and (options.adam_eps_root or "adam_eps_root" in scheduled):
        binding["adam_eps_root"] = options.adam_eps_root
    for variant in VARIANTS:
        if variant.value and not variant.is_on(stored):
            continue  # A float of one width loads into any other.
        if variant.must_agree and (rule == MUON or variant.for_adamw):
            keywords = variant.keyword, *(variant.settings if variant.is_on(stored) else ())
            binding |= {name: stored[name] for name in keywords if name in stored}
    if rule == MUON:
        rows = coefficients.rows_for(options.ns_coefficients, options.ns_steps)
        binding["ns_coefficients"] = [list(row) for row in rows]
        if callable(options.scaling):  # A file cannot hold a function, but it can hold its values.
            view = route.matrix_view
            shapes = (f"{fan_out} x {fan_in}" for _, fan_out, fan_in in view.matrices)
            binding["scaling"] = dict(zip(shapes, view.scales(options.scaling), strict=True))
    return binding | {name: SCHEDULE for name in scheduled if name in binding}
