"""A drop-in for `optax.contrib.muon`: its signature, numbers and state, on our engine."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers, MuonState

from muon_core import coefficients
from muon_core.errors import FLOAT_DTYPES, bad_value
from muon_core.matrix import Matrix, View
from muon_core.options import Iteration, working_dtype
from muon_core.scalings import SCALINGS
from muon_jax import scalars, step
from muon_jax.params import tree
from muon_jax.params.layout import Layout, Matrices
from muon_jax.params.shardings import Shardings

__all__ = ["MuonDimensionNumbers", "muon"]

_PRESETS: dict[str, coefficients.Coefficients] = {
    "standard": coefficients.PRESETS["original"][1][0],
    "dion": coefficients.PRESETS["you"][1],
}

# Optax bounds "aol" and "schatten" by this, whatever its `eps` is.
_PRECONDITIONER_EPS = 1e-8


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: coefficients.Coefficients = _PRESETS["standard"],
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps_root: float = 0.0,
    adam_weight_decay: float = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: float | None = None,
    param_shardings: Any = None,
    ensemble_axes: str | tuple[str, ...] = (),
) -> optax.GradientTransformationExtraArgs:
    """`optax.contrib.muon`, with each matrix orthogonalized once on a mesh, in fewer FLOPs.

    The arguments are the original's, except that `preconditioning="spectral"` raises and that
    `param_shardings` and `ensemble_axes` are those of `muon_jax.muon`. The state is the original's
    too, so checkpoints load in both directions.

    Example:
        >>> tx = muon(0.02, weight_decay=0.1, consistent_rms=0.2)
        >>> params = {"kernel": jnp.ones((4, 8)), "bias": jnp.zeros(8)}
        >>> updates, state = tx.update(params, tx.init(params), params)
    """
    coeffs, iteration = _iteration(ns_coeffs, ns_steps, preconditioning)
    shardings = Shardings(param_shardings, ensemble_axes)
    matrices = _matrices(muon_weight_dimension_numbers)
    ns_eps = eps if preconditioning == "frobenius" else _PRECONDITIONER_EPS
    engine = _Orthogonalizer(matrices, shardings, iteration, ns_eps, adaptive, consistent_rms)
    stored_dtype = None if mu_dtype is None else jax.dtypes.canonicalize_dtype(mu_dtype)

    def init(params: Any) -> MuonState:
        if jax.tree.leaves(params):  # `optax.tree.map_params` passes a tree without leaves.
            engine.leaves(params)  # Raises for what cannot be a matrix.
        mu = optax.tree.zeros_like(params, dtype=stored_dtype)
        return MuonState(jnp.zeros((), jnp.int32), mu, jnp.asarray(coeffs))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, MuonState]:
        weights = grads if params is None else params
        leaves = engine.leaves(weights, state.mu, grads)
        grads = _constrain(grads, {name: leaf.layout for name, leaf in leaves.items()})
        mu = optax.tree.update_moment(grads, state.mu, beta, 1)
        count = optax.safe_increment(state.count)
        if nesterov:
            ahead = optax.tree.bias_correction(mu, beta, optax.safe_increment(count))
            now = optax.tree.bias_correction(grads, beta, count)
            unbiased = optax.tree.update_moment(now, ahead, beta, 1)
        else:
            unbiased = optax.tree.bias_correction(mu, beta, count)
        state = state._replace(count=count, mu=optax.tree.cast(mu, stored_dtype))
        return engine.directions(unbiased, leaves, weights), state

    def labels(params: Any) -> Any:
        return jax.tree.map(lambda matrix: "muon" if matrix else "adam", matrices(params))

    halves = {
        "muon": optax.chain(
            optax.GradientTransformation(init, update),  # type: ignore[arg-type]
            optax.identity(),  # Holds the place that the scale has in the original's state.
            optax.add_decayed_weights(weight_decay, weight_decay_mask),
            optax.scale_by_learning_rate(learning_rate),
        ),
        "adam": optax.adamw(
            learning_rate if adam_learning_rate is None else adam_learning_rate,
            b1=adam_b1,
            b2=adam_b2,
            eps=eps,
            eps_root=adam_eps_root,
            mu_dtype=mu_dtype,
            weight_decay=adam_weight_decay,
            nesterov=nesterov,
        ),
    }
    return optax.partition(
        {k: _with_sharded_state(h, shardings) for k, h in halves.items()}, labels
    )


@dataclasses.dataclass(frozen=True)
class _Orthogonalizer:
    """Takes the bias-corrected momenta through the engine, and scales them as Optax does."""

    matrices: Callable[[Any], Any]
    shardings: Shardings
    iteration: Iteration
    eps: Any
    adaptive: bool
    consistent_rms: Any

    def leaves(self, params: Any, *alike: Any) -> dict[str, Matrices]:
        """Returns the view and layout of each parameter that has elements."""
        matrices, found = tree.leaves(self.matrices(params)), {}
        layouts = _layouts(self.shardings, params, *alike)
        for name, x in tree.arrays(params).items():
            if x.dtype.name not in FLOAT_DTYPES:
                raise ValueError(
                    f"{name!r} has dtype {x.dtype.name}, and Muon needs a real floating type. "
                    "Send it to Adam with None in muon_weight_dimension_numbers."
                )
            if x.size:
                view = View.of(name, layouts[name].global_shape(x.shape), matrices[name])
                found[name] = Matrices(view, layouts[name])
        return found

    def directions(self, momenta: Any, leaves: dict[str, Matrices], params: Any) -> Any:
        """Returns the updates before decay and rate, typed as `momenta` and sharded as `params`."""
        arrays, weights, done = tree.arrays(momenta), tree.arrays(params), {}
        wide = [arrays[name].astype(working_dtype(arrays[name].dtype.name)) for name in leaves]
        turned = [Matrices(_as_optax_turns_it(view), layout) for view, layout in leaves.values()]
        orthogonal = step.orthogonalize(wide, turned, self.eps, self.iteration, True)
        for (name, (view, layout)), u, (x, _) in zip(leaves.items(), wide, orthogonal, strict=True):
            if self.adaptive:
                x = layout.whole_sum(u * x, tuple(range(x.ndim))) * x
            x = (self._scale(view) * x).astype(arrays[name].dtype)
            done[name] = layout.hand_back(x, weights[name])
        return tree.replace(momenta, done)

    def _scale(self, view: View) -> Any:
        if self.consistent_rms is None:
            return SCALINGS["original"](view.fan_out, view.fan_in)
        return self.consistent_rms * max(view.fan_out, view.fan_in) ** 0.5


def _as_optax_turns_it(view: View) -> View:
    """Makes the rows the inputs, or axis 0 of a 2-D array. It matters to "aol" on square ones."""
    rows, columns = ((0,), (1,)) if len(view.shape) == 2 else (view.inputs, view.outputs)
    return View.of("", view.shape, Matrix(inputs=columns, outputs=rows))


def _iteration(ns_coeffs: Any, ns_steps: Any, preconditioning: str) -> tuple[Any, Iteration]:
    """Returns the coefficients as Optax stores them, and the iteration that they stand for."""
    try:
        coeffs = coefficients.plain(
            _PRESETS[ns_coeffs] if isinstance(ns_coeffs, str) else ns_coeffs
        )
    except (KeyError, ValueError):
        wanted = "'standard', 'dion', a triple of finite numbers that is not traced, or several"
        raise bad_value("ns_coeffs", ns_coeffs, wanted) from None
    options = scalars.options(
        ns_coefficients=coeffs, ns_steps=ns_steps, preconditioning=preconditioning
    )
    if isinstance(coeffs[0], tuple):  # Optax runs each row once, and only checks `ns_steps`.
        if len(coeffs) > ns_steps:
            raise bad_value("ns_steps", ns_steps, f"{len(coeffs)}, the length of ns_coeffs")
        options = dataclasses.replace(options, ns_steps=None)
    return coeffs, dataclasses.replace(options.iteration(), optax_eps=True)


def _matrices(dimension_numbers: Any) -> Callable[[Any], Any]:
    """Returns a function from parameters to a tree of `Matrix`, with False for Adam's."""

    def is_leaf(node: Any) -> bool:
        return node is None or isinstance(node, MuonDimensionNumbers)

    def spread(numbers: Any, subtree: Any) -> Any:
        if not is_leaf(numbers):
            wanted = "MuonDimensionNumbers or None for each leaf"
            raise bad_value("muon_weight_dimension_numbers", numbers, wanted)
        return jax.tree.map(lambda _: numbers is not None and Matrix(*numbers), subtree)

    def matrices(params: Any) -> Any:
        if dimension_numbers is None:
            return jax.tree.map(lambda x: x.ndim == 2 and Matrix(0, 1), params)
        prefix = dimension_numbers(params) if callable(dimension_numbers) else dimension_numbers
        return jax.tree.map(spread, prefix, params, is_leaf=is_leaf)

    return matrices


def _with_sharded_state(
    half: optax.GradientTransformation, shardings: Shardings
) -> optax.GradientTransformationExtraArgs:
    """Shards the moments like their parameters, which `jit(init)` would not do by itself."""

    def init(params: Any) -> Any:
        layouts = _layouts(shardings, params)
        if (placed := next((x for x in layouts.values() if x.mesh), None)) is None:
            return half.init(params)
        return optax.tree.map_params(
            half,
            lambda moment, param, layout: layout.zeros_like(param, moment.dtype),
            half.init(params),
            params,
            tree.replace(params, layouts),
            transform_non_params=lambda x: placed.replicated(x.ndim).constrain(x),
        )

    return optax.GradientTransformationExtraArgs(init, optax.with_extra_args_support(half).update)


def _layouts(shardings: Shardings, *trees: Any) -> dict[str, Layout]:
    """Returns each parameter's layout, from trees of its arrays, the most telling first."""
    shardings.hints.observe(trees[0])
    named = [tree.arrays(arrays) for arrays in trees]
    arrays = {name: [x[name] for x in named if name in x] for name in named[0]}
    return {n: shardings.layout(n, x, state=x[1:2]) for n, x in arrays.items()}


def _constrain(arrays: Any, layouts: dict[str, Layout]) -> Any:
    named = tree.arrays(arrays)
    return tree.replace(arrays, {n: layout.constrain(named[n]) for n, layout in layouts.items()})
