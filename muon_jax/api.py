"""The public functions."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from muon_core.coefficients import Coefficients
from muon_core.errors import bad_value, check_matrices, explains_unknown_options
from muon_core.explain import Explanation
from muon_core.matrix import Matrix, View
from muon_core.options import DEFAULTS, OPTION_NAMES, working_dtype
from muon_core.qk_clip import QKClip
from muon_core.routing import ADAMW, MUON, Router, Rules
from muon_jax import scalars, tree
from muon_jax.exchange import Leaf, orthogonalize_leaves
from muon_jax.mesh import Shardings
from muon_jax.optimizer import Optimizer


@explains_unknown_options
def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = DEFAULTS.momentum,
    nesterov: bool = DEFAULTS.nesterov,
    weight_decay: float = DEFAULTS.weight_decay,
    scaling: str = DEFAULTS.scaling,
    ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
    ns_steps: int | None = DEFAULTS.ns_steps,
    eps: float = DEFAULTS.eps,
    ns_dtype: Any = DEFAULTS.ns_dtype,
    ns_method: str = DEFAULTS.ns_method,
    momentum_dtype: Any = DEFAULTS.momentum_dtype,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_b1: float = DEFAULTS.adam_b1,
    adam_b2: float = DEFAULTS.adam_b2,
    adam_eps: float = DEFAULTS.adam_eps,
    adam_weight_decay: float = DEFAULTS.adam_weight_decay,
    no_decay: Iterable[str] | None = None,
    rules: Rules | None = None,
    strict_rules: bool = True,
    preconditioning: str = DEFAULTS.preconditioning,
    normuon: bool = DEFAULTS.normuon,
    normuon_b2: float = DEFAULTS.normuon_b2,
    normuon_eps: float = DEFAULTS.normuon_eps,
    cautious_weight_decay: bool = DEFAULTS.cautious_weight_decay,
    qk_clip: QKClip | None = None,
    master_weights: bool = DEFAULTS.master_weights,
    skip_nonfinite: bool = DEFAULTS.skip_nonfinite,
    reproducible: bool = DEFAULTS.reproducible,
    share_replicas: bool = DEFAULTS.share_replicas,
    param_shardings: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the hidden matrices of a model, and AdamW for its other parameters.

    Muon (Jordan et al. 2024) replaces the singular values of each matrix's momentum by values
    near 1, and steps along the result:

        M = momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G  if nesterov else M
        W = W - learning_rate * (scale * orthogonalize(U) + weight_decay * W)

    On a mesh each matrix is orthogonalized once, on one device, and the update is the same as
    without a mesh. With `master_weights` or `qk_clip` it must come last in its chain, since it has
    to know the weights that result. docs/options.md describes each keyword in full.

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of the momentum.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The decoupled weight decay of the matrices.
        scaling: "match_rms_adamw", "original", "spectral" or "none".
        ns_coefficients: "original", "polar_express", "you", "deepseek_v4", one (a, b, c), or a list
            of them.
        ns_steps: The number of Newton-Schulz steps; None is the coefficients' own.
        eps: The least norm that a matrix is divided by.
        ns_dtype: The type of the products; None is float32 on CPU, float16 on GPU and bfloat16 on
            TPU, or float64 for float64 parameters.
        ns_method: "auto", "standard" or "gram".
        momentum_dtype: The type of the momentum; None is float32, or float64 for float64.
        adam_learning_rate: AdamW's rate or schedule; None is `learning_rate`.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of AdamW's second moment.
        adam_eps: AdamW's epsilon.
        adam_weight_decay: AdamW's weight decay.
        no_decay: Globs over names that are exempt from decay; None is biases and norm gains.
        rules: Globs over names, each with "muon", "adamw", "frozen" or a `Matrix`.
        strict_rules: Whether a glob that matches nothing is an error.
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
        param_shardings: For Auto or Manual mesh axes: a tree, or a prefix of one, of shardings,
            specs or the sharded parameters.

    Returns:
        A transformation whose state is a `MuonState`.

    Example:
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), muon(3e-4, weight_decay=0.1))
        >>> params = {"dense": {"kernel": jnp.ones((4, 8)), "bias": jnp.zeros(8)}}
        >>> updates, state = tx.update(params, tx.init(params), params)
    """
    options = scalars.options(**_shared(locals()))
    if qk_clip is not None and not isinstance(qk_clip, QKClip):
        raise bad_value("qk_clip", qk_clip, "a QKClip, or None")
    options.check_reproducible("qk_clip", qk_clip, None)
    rates = dict.fromkeys((MUON, ADAMW), scalars.rate("learning_rate", learning_rate))
    if adam_learning_rate is not None:
        rates[ADAMW] = scalars.rate("adam_learning_rate", adam_learning_rate)
    router = Router.of(rules, no_decay, strict_rules)
    optimizer = Optimizer(options, router, Shardings(param_shardings), rates, qk_clip)
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


@explains_unknown_options
def scale_by_muon(
    *,
    momentum: float = DEFAULTS.momentum,
    nesterov: bool = DEFAULTS.nesterov,
    scaling: str = DEFAULTS.scaling,
    ns_coefficients: Coefficients = DEFAULTS.ns_coefficients,
    ns_steps: int | None = DEFAULTS.ns_steps,
    eps: float = DEFAULTS.eps,
    ns_dtype: Any = DEFAULTS.ns_dtype,
    ns_method: str = DEFAULTS.ns_method,
    momentum_dtype: Any = DEFAULTS.momentum_dtype,
    rules: Rules | None = None,
    strict_rules: bool = True,
    preconditioning: str = DEFAULTS.preconditioning,
    normuon: bool = DEFAULTS.normuon,
    normuon_b2: float = DEFAULTS.normuon_b2,
    normuon_eps: float = DEFAULTS.normuon_eps,
    reproducible: bool = DEFAULTS.reproducible,
    share_replicas: bool = DEFAULTS.share_replicas,
    param_shardings: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The Muon half alone: `scale * orthogonalize(U)`, with no rate, sign or decay.

    Every leaf that it is given goes to Muon, so select the matrices with `optax.partition`. The
    keywords are those of `muon`.

    Example:
        >>> matrices = optax.chain(scale_by_muon(), optax.scale_by_learning_rate(3e-4))
    """
    options = scalars.options(**_shared(locals()))
    router = Router.of(rules, None, strict_rules)
    optimizer = Optimizer(options, router, Shardings(param_shardings), rates=None)
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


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
) -> jax.Array:
    """Pushes the singular values of each matrix in the last two axes of `x` towards 1.

    The keywords are those of `muon`. The result has the shape, dtype and sharding of `x`. Inside
    your own `shard_map`, each device's block counts as a whole matrix.
    """
    options = scalars.options(**_shared(locals()))
    x = x if tree.is_sparse(x) else jnp.asarray(x)
    check_matrices(x.shape, x.dtype.name, tree.is_sparse(x))
    options.check_reproducible("the dtype of x", x.dtype.name, "float32")
    if x.size == 0:
        return x
    leaf = Leaf(View.of("x", x.shape, Matrix(-1, -2)), Shardings.of_block(x))
    wide = x.astype(working_dtype(x.dtype.name))
    return orthogonalize_leaves([wide], [leaf], options.eps, options.iteration())[0].astype(x.dtype)


def explain(params: Any, rules: Rules | None = None, *, strict_rules: bool = True) -> Explanation:
    """Shows how `muon` would route `params`: print the result to get a table.

    Args:
        params: A tree of arrays or of `jax.ShapeDtypeStruct`s, or an Equinox or NNX model.
        rules: As for `muon`.
        strict_rules: As for `muon`.
    """
    optimizer = Optimizer(DEFAULTS, Router.of(rules, None, strict_rules), Shardings(None), rates={})
    params = _trainable(params)
    optimizer.router.check_globs([*tree.leaves(params)])
    platform = jax.default_backend()
    routes, _ = optimizer.survey(params)
    return Explanation(routes.values(), platform if platform in ("cpu", "tpu") else "gpu")


def _shared(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in OPTION_NAMES}


def _trainable(model: Any) -> Any:
    """Leaves out what a whole model holds beside its parameters."""
    packages = {kind.__module__.rsplit(".", 1)[0] for kind in type(model).__mro__}
    if "flax.nnx" in packages and not hasattr(model, "keys"):
        from flax import nnx

        return nnx.state(model, nnx.Param)
    if "equinox._module" in packages:
        return jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, model)
    return model
