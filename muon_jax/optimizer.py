"""The transformation: passes each parameter through the stages of its rule."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_core.options import Options, working_dtype
from muon_core.qk_clip import NO_MAXIMA, QKClip, find_layers
from muon_core.routing import FROZEN, MUON, NO_MATRIX, Route, Router, finds_no_matrix
from muon_jax import adamw, apply, momentum, qk_clip, scale, state, tree
from muon_jax.exchange import Leaf, orthogonalize_leaves
from muon_jax.mesh import HIDDEN_SPECS, Layout, Shardings, max_over_manual_axes
from muon_jax.scalars import is_zero
from muon_jax.state import MuonState, Slots
from muon_jax.survey import Survey, survey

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
        if params is None:  # A state whose gradient is None then has nothing to be held against.
            idle = tree.leaves(updates).keys() - grads.keys()
            old = {name: slots for name, slots in old.items() if name not in idle}
        state.check(old, routes, {n: x.shape for n, x in (grads | weights).items()}, self.options)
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
                route, slots, param = routes[name], old[name] | new[name], weights.get(name)
                rate, factor = rates[route.rule], factors.get(name)
                steps[name], new[name] = self._apply(x, param, slots, route, rate, factor)

        skipped = opt_state.skipped
        if self.options.skip_nonfinite:
            skip = _any_nonfinite(live)
            kept = (jax.tree.map(jnp.zeros_like, steps), {n: old[n] for n in new}, opt_state.count)
            choose = functools.partial(jnp.where, skip)
            steps, new, count = jax.tree.map(choose, kept, (steps, new, count))
            skipped = jnp.where(skip, optax.safe_increment(skipped), skipped)

        typed = {
            name: _as_update(steps.get(name), grad, weights.get(name, grad), layouts[name])
            for name, grad in grads.items()
        }
        new_state = state.replace(opt_state, new, count=count, skipped=skipped)
        return tree.replace(updates, typed), new_state

    def survey(
        self, model: Any, grads: Arrays | None = None, slots: Mapping[str, Slots] | None = None
    ) -> Survey:
        """Returns the route and layout of each array in `model`, and checks any gradients."""
        use_muon = True if self.rates is None else None
        return survey(model, self.router, self.shardings, use_muon, grads, slots or {})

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
        weight: Any
        if "master" in slots:
            weight = apply.current_master(slots["master"], param, rate)
        else:
            weight = None if param is None else jnp.asarray(param, direction.dtype)
        exactly = options.reproducible and is_muon
        step = apply.step(direction, weight, rate, decay, options.cautious_weight_decay, exactly)
        if factor is not None:
            factor = factor.astype(step.dtype)
            step = factor * step + (factor - 1) * weight  # Exact where the factor is 1.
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


def _as_update(step: Any, grad: jax.Array, param: jax.Array, layout: Layout) -> jax.Array:
    """Gives a step the type that Optax's wrappers expect. A frozen parameter has None."""
    if step is None:
        is_float0 = param.dtype == jax.dtypes.float0
        return param if is_float0 else layout.constrain(jnp.zeros_like(param))
    return layout.constrain(step.astype(max(grad.dtype, param.dtype, key=lambda t: t.itemsize)))


def _any_nonfinite(grads: Arrays) -> jax.Array:
    flags = [
        max_over_manual_axes((~jnp.isfinite(g)).any().astype(jnp.int32)) for g in grads.values()
    ]
    return sum(flags, jnp.int32(0)) > 0
