"""The transformation: Optax's conventions around the pipeline of `step.py`."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_core.options import Options, working_dtype
from muon_core.qk_clip import QKClip, find_layers
from muon_core.routing import FROZEN, MUON, Route, Router, evidence, warning_for
from muon_jax import chain_checks, first_use, migrations, scalars, state, step, variants
from muon_jax.params import tree
from muon_jax.params.facts import Memory
from muon_jax.params.layout import Layout, max_over
from muon_jax.params.resolve import Resolved, resolve_params
from muon_jax.params.shard import ParamShard
from muon_jax.params.shardings import HIDDEN_SPECS, Shardings
from muon_jax.state import Slots, State
from muon_jax.variants.hooks import Context, Hooks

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
        ns_kernel: The keyword of that name.
        schedules: The keywords that follow a schedule, in place of their values in `options`.
        made_by: A function and its arguments, which make it again.
    """

    options: Options
    router: Router
    shardings: Shardings
    rates: Mapping[str, Any] | None
    clip: QKClip | None = None
    ns_kernel: str | None = None
    schedules: scalars.Schedules = ()
    made_by: tuple[Any, Any] | None = None
    _warned: set[str] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def _memory(self) -> Memory:
        return Memory()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the user's keywords, and as plain data what it has learned of the model."""
        if self.made_by is None:
            return super().__reduce_ex__(protocol)
        learned = {"facts": self._memory.saved(), "shardings": self.shardings.saved()}
        return *self.made_by, learned

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        if self.made_by is None:
            vars(self).update(saved, router=migrations.pickled_router(saved["router"]))
        else:
            self._memory.restore(saved["facts"])
            self.shardings.restore(saved["shardings"])

    def init(self, params: Any) -> State:
        """Returns the state before the first step, sharded like `params`."""
        routes, layouts = self.resolve(params)
        if routes:  # `optax.tree.map_params` passes a tree without leaves.
            self.check_globs(params, routes)
            if self.clip is not None:
                find_layers(self.clip, [*routes.values()], self.router.strict)
        if warning := warning_for(routes.values()):
            self._warn_once(warning)
        created = state.create(params, routes, layouts, self.options)
        for hooks in self._hooks(routes, layouts, {}):
            hooks.inspect(tree.arrays(params))
        return created

    def update(
        self, updates: Any, opt_state: Any, params: Any = None, **inputs: Any
    ) -> tuple[Any, State]:
        """Turns gradients into updates. A gradient of None leaves its parameter's state alone."""
        grads, weights, old = tree.arrays(updates), tree.arrays(params), state.by_name(opt_state)
        routes, layouts = self.resolve(updates if params is None else params, grads, old)
        if params is None:  # Then we cannot check the state of a parameter with no gradient.
            idle = tree.leaves(updates).keys() - grads.keys()
            old = {name: slots for name, slots in old.items() if name not in idle}
        state.check(old, routes, {n: x.shape for n, x in (grads | weights).items()}, self.options)
        state.check_values(opt_state, old)
        given = jax.tree.map(state.fetched, old)
        old = {name: state.for_step(slots, layouts[name]) for name, slots in given.items()}
        options = scalars.options_at(self.options, self.schedules, opt_state.count)
        rates = self._rates(routes, layouts, opt_state.count)
        enabled = self._hooks(routes, layouts, rates)
        for hooks in enabled:
            hooks.begin(inputs)
        if self.clip is None:
            chain_checks.check_unused_maxima(inputs.get("max_logits"), updates, self._warn_once)

        shards, count = {}, optax.safe_increment(opt_state.count)
        for name, grad in grads.items():
            route, layout = routes[name], layouts[name]
            if (
                route.rule == MUON
                and layout.hidden
                and not (layout.hints or self.options.share_replicas)
            ):
                self._warn_once(HIDDEN_SPECS)
            if route.rule != FROZEN:
                grad = layout.constrain(jnp.asarray(grad, working_dtype(route.param.dtype)))
                rate = None if rates[name] is None else layout.local(rates[name])
                arrays = layout.receive(weights.get(name)), grad, dict(old[name]), rate, count
                shards[name] = ParamShard(route, layout, options, *arrays)
        later = chain_checks.check_followers(_final_updates(shards, enabled), self._warn_once)
        for name, factor in later.items():
            shards[name].later_factor = factor
        matrices = ((x.view, x.grad.dtype.name) for x in shards.values() if x.route.rule == MUON)
        iteration = first_use.iteration(self.options, self.ns_kernel, matrices)
        steps = step.run(shards, options, iteration, enabled, count)
        new = {name: shard.state for name, shard in shards.items()}

        figures = {name: shard.figures for name, shard in shards.items() if shard.figures}
        earlier = state.figures_of(opt_state) or jax.tree.map(jnp.zeros_like, figures)

        skipped = opt_state.skipped
        if self.options.skip_nonfinite:
            skip = _any_nonfinite(shards.values())
            kept = {n: old[n] for n in new}, {n: earlier[n] for n in figures}, opt_state.count
            steps, new, figures, count = jax.tree.map(
                functools.partial(jnp.where, skip),
                (jax.tree.map(jnp.zeros_like, steps), *kept),
                (steps, new, figures, count),
            )
            skipped = jnp.where(skip, optax.safe_increment(skipped), skipped)
        new = {n: state.after_step(x, given[n], layouts[n], self.options) for n, x in new.items()}

        typed = {
            name: _as_update(steps.get(name), grad, weights.get(name, grad), layouts[name])
            for name, grad in grads.items()
        }
        latest = earlier | figures if self.options.diagnostics else None
        return tree.replace(updates, typed), state.replace(opt_state, new, count, skipped, latest)

    def resolve(
        self, model: Any, grads: Arrays | None = None, slots: Mapping[str, Slots] | None = None
    ) -> Resolved:
        """Returns the route and layout of each array in `model`, and checks any gradients."""
        use_muon = True if self.rates is None else None
        known = self.router, self.shardings, self._memory
        return resolve_params(model, *known, use_muon, grads, slots or {})

    def check_globs(self, model: Any, routes: Mapping[str, Route]) -> None:
        """Raises if the rules are strict, and a glob or `scan_axis` fits nothing in `model`."""
        paths = [name for route in routes.values() for name in route.param.spellings]
        self.router.check_globs(dict.fromkeys([*tree.leaves(model), *paths]))
        axis, is_whole = self.router.scan_axis, not (tree.masked(model) or self.router.rules)
        if axis is not None and self.router.strict and is_whole:
            conclusions = evidence.read([route.param for route in routes.values()], (), axis)
            if not any(axis in (conclusion.stacked or ()) for conclusion in conclusions):
                raise ValueError(
                    f"scan_axis={axis} fits nothing: no module's parameters all have the same "
                    "length on that axis. Name the axis that holds the layers, or leave it out."
                )

    def _rates(
        self, routes: Mapping[str, Route], layouts: Mapping[str, Layout], count: jax.Array
    ) -> dict[str, Any]:
        """Returns each parameter's learning rate after `count` steps, or None if it has none."""
        given = (self.rates or {}).items()
        now = {rule: scalars.value_at("a learning rate", x, count) for rule, x in given}
        return {
            name: scalars.scaled(now.get(route.rule), route.lr_scale, self.options, layouts[name])
            for name, route in routes.items()
        }

    def _hooks(
        self, routes: Mapping[str, Route], layouts: Mapping[str, Layout], rates: Mapping[str, Any]
    ) -> list[Hooks]:
        model = Context(routes, layouts, self.clip, rates)
        return variants.load(self.options.variants(qk_clip=self.clip), model)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def _final_updates(shards: Mapping[str, ParamShard], enabled: Sequence[Hooks]) -> dict[str, str]:
    """Names the parameters whose update nothing may rescale, each with the keyword at stake."""
    found = {name: "master_weights" for name, shard in shards.items() if "master" in shard.state}
    for name, shard in shards.items():
        for hooks in variants.acting_on(shard, enabled):
            if hooks.variant.is_final:
                found.setdefault(name, hooks.variant.keyword)
    return found


def _as_update(change: Any, grad: jax.Array, param: jax.Array, layout: Layout) -> jax.Array:
    """Gives a change the type and sharding that Optax expects. A frozen parameter has None."""
    if change is None:
        is_float0 = param.dtype == jax.dtypes.float0
        return param if is_float0 else layout.zeros_like(param)
    change = change.astype(max(grad.dtype, param.dtype, key=lambda t: t.itemsize))
    return layout.hand_back(layout.constrain(change), param)


def _any_nonfinite(shards: Iterable[ParamShard]) -> jax.Array:
    flags = [
        max_over((~jnp.isfinite(shard.grad)).any().astype(jnp.int32), shard.layout.manual)
        for shard in shards
    ]
    return sum(flags, jnp.int32(0)) > 0
