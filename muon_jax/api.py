"""The public functions."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_core.coefficients import Coefficients
from muon_core.errors import bad_value, check_matrices, explains_unknown_options
from muon_core.matrix import Matrix, View
from muon_core.options import DEFAULTS, OPTION_NAMES, Scheduled, working_dtype
from muon_core.qk_clip import QKClip
from muon_core.routing import ADAMW, MUON, Router, Rules
from muon_core.routing.explain import Entry, Explanation
from muon_core.scalings import Scaling
from muon_jax import first_use, scalars, step
from muon_jax.backends.target import default_platform
from muon_jax.optimizer import Optimizer
from muon_jax.params import tree
from muon_jax.params.layout import Layout, Matrices
from muon_jax.params.rules import from_tree
from muon_jax.params.shardings import Shardings


@explains_unknown_options
def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: Scheduled = DEFAULTS.momentum,
    nesterov: bool = DEFAULTS.nesterov,
    weight_decay: Scheduled = DEFAULTS.weight_decay,
    scaling: Scaling = DEFAULTS.scaling,
    ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
    ns_steps: int | None = DEFAULTS.ns_steps,
    eps: Scheduled = DEFAULTS.eps,
    ns_dtype: Any = DEFAULTS.ns_dtype,
    ns_method: str = DEFAULTS.ns_method,
    momentum_dtype: Any = DEFAULTS.momentum_dtype,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_b1: Scheduled = DEFAULTS.adam_b1,
    adam_b2: Scheduled = DEFAULTS.adam_b2,
    adam_eps: Scheduled = DEFAULTS.adam_eps,
    adam_weight_decay: Scheduled = DEFAULTS.adam_weight_decay,
    no_decay: Iterable[str] | None = None,
    rules: Rules | None = None,
    strict_rules: bool = True,
    preconditioning: str = DEFAULTS.preconditioning,
    normuon: bool = DEFAULTS.normuon,
    normuon_b2: Scheduled = DEFAULTS.normuon_b2,
    normuon_eps: Scheduled = DEFAULTS.normuon_eps,
    cautious_weight_decay: bool = DEFAULTS.cautious_weight_decay,
    qk_clip: QKClip | None = None,
    master_weights: bool = DEFAULTS.master_weights,
    skip_nonfinite: bool = DEFAULTS.skip_nonfinite,
    reproducible: bool = DEFAULTS.reproducible,
    share_replicas: bool = DEFAULTS.share_replicas,
    param_shardings: Any = None,
    ensemble_axes: str | Sequence[str] = (),
    ns_kernel: str | None = None,
    lr_scale: Mapping[str, Any] | None = None,
    weight_decay_scale: Mapping[str, Any] | None = None,
    scan_axis: int | None = None,
    dion_fraction: float | None = DEFAULTS.dion_fraction,
    hyperball: bool = DEFAULTS.hyperball,
    adam_dtype: Any = DEFAULTS.adam_dtype,
    wire_dtype: Any = DEFAULTS.wire_dtype,
    stochastic_rounding: bool | None = DEFAULTS.stochastic_rounding,
    offload_state: bool = DEFAULTS.offload_state,
    diagnostics: bool = DEFAULTS.diagnostics,
    adam_eps_root: Scheduled | None = DEFAULTS.adam_eps_root,
    per_head: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the hidden matrices of a model, and AdamW for its other parameters.

    Muon (Jordan et al. 2024) replaces the singular values of each matrix's momentum by values
    near 1, and steps along the result:

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G  if nesterov else M
        W = W - learning_rate * (scale * orthogonalize(U) + weight_decay * W)

    On a mesh each matrix is orthogonalized once, on one device, and the update is the same as
    without a mesh. With `master_weights`, `hyperball` or `qk_clip` it must come last in its chain,
    since it has to know the weights that result. With half-precision weights only factors and
    schedules may follow it. Any other chain raises. docs/options.md describes each keyword in full.

    The momentum, both weight decays, and every other decay or epsilon may be a schedule: a function
    of the number of steps taken.

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of the momentum.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The decoupled weight decay of the matrices.
        scaling: "match_rms_adamw", "original", "spectral", "none", the RMS of the update, or a
            function of `fan_in` and `fan_out`.
        ns_coefficients: "original", "polar_express", "you", "deepseek_v4", one (a, b, c), or a list
            of them.
        ns_steps: The number of Newton-Schulz steps; None is the coefficients' own.
        eps: The least norm that a matrix is divided by.
        ns_dtype: The type of the products; None is float32 on CPU, float16 on GPU and bfloat16 on
            TPU, or float64 for float64 parameters.
        ns_method: "auto", "standard" or "gram".
        momentum_dtype: The type of the momentum, or "int8"; None is float32 or float64.
        adam_learning_rate: AdamW's rate or schedule; None is `learning_rate`.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of AdamW's second moment.
        adam_eps: AdamW's epsilon.
        adam_weight_decay: AdamW's weight decay.
        no_decay: Globs over names that are exempt from decay; None is biases and norm gains.
        rules: Globs over names, each with "muon", "adamw", "frozen", "auto" or a `Matrix`; a
            function of a name and a shape that returns one; or a tree of Optax's
            `MuonDimensionNumbers`. `trace` reads them from a forward pass.
        strict_rules: Whether a glob that matches nothing is an error. False is for part of a model,
            whose last layer may then need a rule.
        preconditioning: "frobenius", "aol" or "schatten".
        normuon: Whether to even out the output neurons after the iteration.
        normuon_b2: The decay of NorMuon's mean square.
        normuon_eps: NorMuon's epsilon.
        cautious_weight_decay: Whether to decay only where that agrees with the update.
        qk_clip: Attention layers to clip; `update` then takes `max_logits`.
        master_weights: Whether to keep float32 copies of half-precision parameters.
        skip_nonfinite: Whether to skip a step that has an infinite or NaN gradient.
        reproducible: Whether to make the matrices equal bit for bit across twins and meshes.
        share_replicas: Whether replicas divide the matrices among them.
        param_shardings: A tree, or a prefix of one, of shardings, specs or the sharded parameters.
            It is needed inside your own `shard_map`, and optional under Auto axes.
        ensemble_axes: The mesh axes of your own `shard_map` along which the devices hold different
            models, as in a sweep.
        ns_kernel: "plain", "triton", or "auto" for Triton wherever it passes a check. None is
            "auto". Only a GPU uses Triton.
        lr_scale: Globs over names, each with a factor for the learning rate, or an array that has
            one for each scanned layer.
        weight_decay_scale: The same for the weight decay.
        scan_axis: The axis that holds scanned layers, for a model that does not show it.
        dion_fraction: The share of each matrix's rows or columns to orthogonalize in a step
            (Dion2, or Dion3 with `normuon`); None is plain Muon.
        hyperball: Whether each matrix keeps its first norm, in place of scaling and decay (MuonH).
        adam_dtype: The type of AdamW's moments: "bfloat16", or None for float32 or float64.
        wire_dtype: "int8" to exchange matrices at one byte an entry; None is the products' type.
        stochastic_rounding: Whether half-precision weights are rounded at random, so that small
            steps count; None is yes, unless they have master copies.
        offload_state: Whether the state lives in pinned host memory.
        diagnostics: Whether to measure each step, for `diagnostics`.
        adam_eps_root: What AdamW adds to its second moment under the root; None is 0.
        per_head: Whether each head of the query, key and value projections is a matrix of its own.

    Returns:
        A transformation whose state is a `MuonState`.

    Example:
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), muon(3e-4, weight_decay=0.1))
        >>> params = {"dense": {"kernel": jnp.ones((4, 8)), "bias": jnp.zeros(8)}}
        >>> updates, state = tx.update(params, tx.init(params), params)
    """
    no_decay = tuple(no_decay) if isinstance(no_decay, Iterator) else no_decay
    keywords = dict(locals())
    options = scalars.options(**_shared(keywords))
    if qk_clip is not None and not isinstance(qk_clip, QKClip):
        raise bad_value("qk_clip", qk_clip, "a QKClip, or None")
    options.variants(ns_kernel, qk_clip)  # Raises if they do not combine.
    rates = dict.fromkeys((MUON, ADAMW), scalars.rate("learning_rate", learning_rate))
    if adam_learning_rate is not None:
        rates[ADAMW] = scalars.rate("adam_learning_rate", adam_learning_rate)
    rate_factors, decay_factors = map(scalars.factors, (lr_scale, weight_decay_scale))
    router = Router.of(
        from_tree(rules), no_decay, strict_rules, rate_factors, decay_factors, scan_axis, per_head
    )
    shardings, schedules = Shardings(param_shardings, ensemble_axes), scalars.schedules(keywords)
    optimizer = Optimizer(options, router, shardings, rates, qk_clip, ns_kernel, schedules)
    return _transformation(optimizer, "muon", keywords)


@explains_unknown_options
def scale_by_muon(
    *,
    momentum: Scheduled = DEFAULTS.momentum,
    nesterov: bool = DEFAULTS.nesterov,
    scaling: Scaling = DEFAULTS.scaling,
    ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
    ns_steps: int | None = DEFAULTS.ns_steps,
    eps: Scheduled = DEFAULTS.eps,
    ns_dtype: Any = DEFAULTS.ns_dtype,
    ns_method: str = DEFAULTS.ns_method,
    momentum_dtype: Any = DEFAULTS.momentum_dtype,
    rules: Rules | None = None,
    strict_rules: bool = True,
    preconditioning: str = DEFAULTS.preconditioning,
    normuon: bool = DEFAULTS.normuon,
    normuon_b2: Scheduled = DEFAULTS.normuon_b2,
    normuon_eps: Scheduled = DEFAULTS.normuon_eps,
    reproducible: bool = DEFAULTS.reproducible,
    share_replicas: bool = DEFAULTS.share_replicas,
    param_shardings: Any = None,
    ensemble_axes: str | Sequence[str] = (),
    ns_kernel: str | None = None,
    scan_axis: int | None = None,
    dion_fraction: float | None = DEFAULTS.dion_fraction,
    wire_dtype: Any = DEFAULTS.wire_dtype,
    offload_state: bool = DEFAULTS.offload_state,
    per_head: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The Muon half alone: `scale * orthogonalize(U)`, with no rate, sign or decay.

    Every leaf that it is given goes to Muon, so select the matrices with `optax.partition`. The
    keywords are those of `muon`.

    Example:
        >>> matrices = optax.chain(scale_by_muon(), optax.scale_by_learning_rate(3e-4))
    """
    keywords = dict(locals())
    options = scalars.options(**_shared(keywords))
    options.variants(ns_kernel)  # Raises if they do not combine.
    router = Router.of(from_tree(rules), None, strict_rules, scan_axis=scan_axis, per_head=per_head)
    shardings, schedules = Shardings(param_shardings, ensemble_axes), scalars.schedules(keywords)
    optimizer = Optimizer(options, router, shardings, None, None, ns_kernel, schedules)
    return _transformation(optimizer, "scale_by_muon", keywords)


@explains_unknown_options
def orthogonalize(
    x: jax.Array,
    *,
    ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
    ns_steps: int | None = DEFAULTS.ns_steps,
    eps: float = DEFAULTS.eps,
    ns_dtype: Any = DEFAULTS.ns_dtype,
    ns_method: str = DEFAULTS.ns_method,
    preconditioning: str = DEFAULTS.preconditioning,
    reproducible: bool = DEFAULTS.reproducible,
    ns_kernel: str | None = None,
) -> jax.Array:
    """Pushes the singular values of each matrix in the last two axes of `x` towards 1.

    The keywords are those of `muon`. The result has the shape, dtype and sharding of `x`. Inside
    your own `shard_map`, each device's block counts as a whole matrix.
    """
    options = scalars.options(**_shared(locals()))
    if callable(eps):
        raise bad_value("eps", eps, "a number, since there are no steps to count")
    if x is None or isinstance(x, Mapping):
        raise bad_value("x", type(x), "one array; for a tree, map orthogonalize over it")
    x = x if tree.is_sparse(x) else jnp.asarray(x)
    check_matrices(x.shape, x.dtype.name, tree.is_sparse(x))
    view = View.of("x", x.shape, Matrix(-1, -2)) if x.size else None
    iteration = first_use.iteration(options, ns_kernel, [(view, x.dtype.name)] if view else [])
    iteration.backend.check_dtype("x", x.dtype.name)
    if view is None:
        return x
    matrices = Matrices(view, Shardings.of_block(x))
    wide = x.astype(working_dtype(x.dtype.name))
    share = not matrices.layout.manual  # Along the caller's own axes, blocks are not replicas.
    (result,) = step.orthogonalize([wide], [matrices], options.eps, iteration, share)
    return result.direction.astype(x.dtype)


def explain(
    params: Any, rules: Rules | None = None, *, strict_rules: bool = True, **options: Any
) -> Explanation:
    """Shows what `muon` would do with each of `params`: print the result to get a table.

    Args:
        params: A tree of arrays or of `jax.ShapeDtypeStruct`s, or an Equinox, NNX or Keras model.
        rules: As for `muon`.
        strict_rules: As for `muon`.
        **options: Any other keywords of `muon`.
    """
    unknown_rate = {"learning_rate": optax.constant_schedule(1.0)}
    made: Any = muon(**unknown_rate | options, rules=rules, strict_rules=strict_rules).init
    optimizer, params = made.__self__, tree.trainable(params)
    routes, layouts = optimizer.resolve(params)
    optimizer.check_globs(params, routes)
    chosen, entries = scalars.options_at(optimizer.options, optimizer.schedules, jnp.int32(0)), []
    for name, route in routes.items():
        rate = optimizer.rates.get(route.rule)
        decay = chosen.weight_decay if route.rule == MUON else chosen.adam_weight_decay
        rate = None if rate is None or callable(rate) else float(rate)
        entries.append(Entry(route, chosen, rate, float(decay), _sharding(layouts[name])))
    return Explanation(entries, default_platform())


def _transformation(
    optimizer: Optimizer, function: str, keywords: Mapping[str, Any]
) -> optax.GradientTransformationExtraArgs:
    """Returns Optax's pair of functions, which pickles as the call that made it."""
    kept = {k: copy.copy(x) if isinstance(x, dict | list | set) else x for k, x in keywords.items()}
    del kept["param_shardings"]  # It may hold the parameters. The pickle's state has their specs.
    optimizer.made_by = _unpickle, (function, kept)
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


def _unpickle(function: str, keywords: Mapping[str, Any]) -> Optimizer:
    """Repeats a call. Stored pickles name this as `muon_jax._unpickle`, so it has to stay there."""
    functions: dict[str, Any] = {"muon": muon, "scale_by_muon": scale_by_muon}
    return functions[function](**keywords).init.__self__


_unpickle.__module__ = "muon_jax"


def _sharding(layout: Layout) -> str:
    if layout.mesh is None:
        return ""
    return "unknown" if layout.hidden else str(layout.spec(layout.mesh_axes))


def _shared(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in OPTION_NAMES}
