"""The transformation: passes each parameter through the stages of its rule."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_core.errors import check_array, state_misfit
from muon_core.options import Options, working_dtype
from muon_core.qk_clip import NO_MAXIMA, QKClip, find_layers
from muon_core.routing import FROZEN, MUON, NO_MATRIX, Route, Router, finds_no_matrix
from muon_jax import adamw, apply, momentum, qk_clip, routing, scale, state, tree
from muon_jax.exchange import Leaf, orthogonalize_leaves
from muon_jax.mesh import HIDDEN_SPECS, Layout, Shardings, max_over_manual_axes
from muon_jax.scalars import is_zero
from muon_jax.state import MuonState, Slots

Arrays = Mapping[str, jax.Array]


@dataclasses.dataclass
class Optimizer:
    """Holds the options, and gives Optax its `init` and `update`.

    Attributes:
        options: The keywords that both twins share.
        router: The rules.
        shardings: What the user said of the shardings.
        rates: The learning rate or schedule of each rule. None makes this the Muon half alone,
            which returns directions.
        clip: The attention layers to clip.
    """

    options: Options
    router: Router
    shardings: Shardings
    rates: Mapping[str, Any] | None
    clip: QKClip | None = None
    _warned: set[str] = dataclasses.field(default_factory=set)

    def init(self, params: Any) -> MuonState:
        """Returns the state before the first step, sharded like `params`."""
        routes, layouts = self.survey(params)
        if routes:  # `optax.tree.map_params` passes a tree without leaves.
            self.router.check_globs([*tree.leaves(params)])
            if self.clip is not None:
                find_layers(self.clip, [*routes.values()], self.router.strict)
        if finds_no_matrix(routes.values()):
            self._warn_once(NO_MATRIX)
        return state.create(params, routes, layouts, self.options)

    def update(
        self, updates: Any, opt_state: Any, params: Any = None, *, max_logits: Any = None, **_: Any
    ) -> tuple[Any, MuonState]:
        """Turns gradients into updates. A gradient of None leaves its parameter's state alone."""
        grads, weights, old = tree.arrays(updates), tree.arrays(params), state.by_name(opt_state)
        routes, layouts = self.survey(updates if params is None else params, grads, old)
        known = tree.leaves(updates)
        shapes = {name: x.shape for name, x in (grads | weights).items()}
        state.check(
            {n: s for n, s in old.items() if n in routes or n not in known},
            routes,
            shapes,
            self.options,
        )
        factors = self._clip_factors(max_logits, routes, layouts)

        live = {
            name: layouts[name].constrain(jnp.asarray(g, working_dtype(routes[name].param.dtype)))
            for name, g in grads.items()
            if routes[name].rule != FROZEN
        }
        count = optax.safe_increment(opt_state.count)
        steps, new = self._directions(live, old, routes, layouts, count)
        if self.rates is not None:
            rates = {k: r(opt_state.count) if callable(r) else r for k, r in self.rates.items()}
            for name, x in steps.items():
                route, slots = routes[name], {**old[name], **new[name]}
                rate, factor = rates[route.rule], factors.get(name)
                steps[name], new[name] = self._apply(
                    x, weights.get(name), slots, route, rate, factor
                )

        new = {n: {k: x.astype(old[n][k].dtype) for k, x in s.items()} for n, s in new.items()}
        skipped = opt_state.skipped
        if self.options.skip_nonfinite:
            skip = _any_nonfinite(live)
            kept = (jax.tree.map(jnp.zeros_like, steps), {n: old[n] for n in new}, opt_state.count)
            choose = functools.partial(jnp.where, skip)
            steps, new, count = jax.tree.map(choose, kept, (steps, new, count))
            skipped = jnp.where(skip, optax.safe_increment(skipped), skipped)

        for name, grad in grads.items():
            like = weights.get(name, grad)
            if name in steps:
                dtype = max(grad.dtype, like.dtype, key=lambda dtype: dtype.itemsize)
                steps[name] = layouts[name].constrain(steps[name].astype(dtype))
            else:
                steps[name] = like if like.dtype == jax.dtypes.float0 else jnp.zeros_like(like)
        new_state = state.replace(opt_state, new, count=count, skipped=skipped)
        return tree.replace(updates, steps), new_state

    def survey(
        self, model: Any, grads: Arrays | None = None, slots: Mapping[str, Slots] | None = None
    ) -> tuple[dict[str, Route], dict[str, Layout]]:
        """Returns the route and layout of each array in `model`, and checks any gradients."""
        arrays, slots = tree.arrays(model), slots or {}
        layouts = {}
        for name, x in arrays.items():
            others = [y for slot, y in slots.get(name, {}).items() if slot != "normuon"]
            others += [grads[name]] if grads and name in grads else []
            alike = [y for y in (x, *others) if y.shape == x.shape and not tree.is_sparse(y)]
            layouts[name] = (
                self.shardings.layout(name, alike) if alike else Layout(None, ((),) * x.ndim)
            )
        shapes = {name: layouts[name].global_shape(x.shape) for name, x in arrays.items()}
        tables = routing.embedding_tables(model)
        params = [
            routing.describe(
                name,
                shapes,
                x.dtype.name,
                name in tables,
                grads is None or name in grads or name in slots,
            )
            for name, x in arrays.items()
        ]
        routed = self.router.route(params, use_muon=True if self.rates is None else None)
        routes = dict(zip(arrays, routed, strict=True))
        for name, route in routes.items():
            if route.rule != FROZEN:
                check_array(f"Parameter {name!r}", route.param.dtype, tree.is_sparse(arrays[name]))
        for name, grad in (grads or {}).items():
            if name not in arrays or grad.shape != arrays[name].shape:
                raise state_misfit(
                    [f"{name!r} has a gradient of shape {grad.shape} and no such weight"]
                )
            if routes[name].rule != FROZEN:
                check_array(f"The gradient of {name!r}", grad.dtype.name, tree.is_sparse(grad))
        return routes, layouts

    def _directions(
        self,
        grads: Arrays,
        old: Mapping[str, Slots],
        routes: Mapping[str, Route],
        layouts: Mapping[str, Layout],
        step: jax.Array,
    ) -> tuple[dict[str, jax.Array], dict[str, Slots]]:
        """Returns each parameter's direction, before rate and decay, and its new state."""
        options, directions, new, leaves = self.options, {}, {}, {}
        for name, grad in grads.items():
            if routes[name].rule == MUON:
                leaves[name] = Leaf(routes[name].matrix_view, layouts[name])
                directions[name], m = momentum.advance(grad, old[name]["momentum"], options)
                new[name] = {"momentum": m}
            else:
                moments = old[name]["adam_mu"], old[name]["adam_nu"]
                directions[name], mu, nu = adamw.direction(grad, *moments, step, options)
                new[name] = {"adam_mu": mu, "adam_nu": nu}

        if any(leaf.layout.hidden for leaf in leaves.values()):
            self._warn_once(HIDDEN_SPECS)
        orthogonal = orthogonalize_leaves(
            [directions[name] for name in leaves],
            [*leaves.values()],
            options.eps,
            options.iteration(),
            options.share_replicas,
        )
        for (name, leaf), x in zip(leaves.items(), orthogonal, strict=True):
            if options.normuon:
                x, new[name]["normuon"] = scale.by_neuron(x, old[name]["normuon"], leaf, options)
            directions[name] = scale.by_shape(x, leaf, options)
        return directions, new

    def _apply(
        self, direction: jax.Array, param: Any, slots: Slots, route: Route, rate: Any, factor: Any
    ) -> tuple[jax.Array, Slots]:
        """Returns one parameter's update, and its state with any master weights moved too."""
        options, is_muon = self.options, route.rule == MUON
        decay = options.weight_decay if is_muon else options.adam_weight_decay
        decay = decay if route.decay else 0.0
        if param is None and (not is_zero(decay) or factor is not None or "master" in slots):
            raise ValueError(
                "Weight decay, qk_clip and master_weights need the parameters. Call "
                "update(gradients, state, params)."
            )
        if "master" in slots:
            weight = apply.current_master(slots["master"], param)
        else:
            weight = None if param is None else jnp.asarray(param, direction.dtype)
        exactly = options.reproducible and is_muon
        step = apply.step(direction, weight, rate, decay, options.cautious_weight_decay, exactly)
        if factor is not None:
            factor = factor.astype(step.dtype)
            step = jnp.where(factor < 1, factor * (weight + step) - weight, step)
        if "master" in slots:
            return apply.towards(weight + step, param), {**slots, "master": weight + step}
        return step, slots

    def _clip_factors(
        self, max_logits: Any, routes: Mapping[str, Route], layouts: Mapping[str, Layout]
    ) -> Arrays:
        if self.clip is None:
            return {}  # In a chain, max_logits may be meant for another transformation.
        if max_logits is None:
            self._warn_once(NO_MAXIMA)
            return {}
        layers = find_layers(self.clip, [*routes.values()], strict=False)
        return qk_clip.factors(max_logits, layers, self.clip.threshold, layouts)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def _any_nonfinite(grads: Arrays) -> jax.Array:
    flags = [
        max_over_manual_axes((~jnp.isfinite(g)).any().astype(jnp.int32)) for g in grads.values()
    ]
    return sum(flags, jnp.int32(0)) > 0
