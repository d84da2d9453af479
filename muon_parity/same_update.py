"""The parity check for a user's own model."""

import importlib.util
from typing import Any


def assert_same_update(
    params: Any,
    model: Any,
    *,
    name_map: Any = None,
    jax_rules: Any = None,
    torch_rules: Any = None,
    **options: Any,
) -> None:
    """Asserts that a JAX model and its torch port get the same update.

    Each twin routes its whole model, and the parameters are paired as in `interop.load`. Each pair
    must have the same rule, matrices, rate and decay. Both twins and the oracle then take a few
    steps on the same weights and gradients. Those are drawn, so both models may be abstract, and
    neither changes. docs/parity.md has the limits.

    Args:
        params: A tree of arrays or of `jax.ShapeDtypeStruct`s, or an NNX or Equinox model.
        model: A `torch.nn.Module`, which may be on the meta device.
        name_map: JAX names with their torch names, for those that do not pair up on their own.
        jax_rules: The `rules` of `muon_jax.muon`.
        torch_rules: The `rules` of `muon_torch.Muon`.
        **options: Other keywords of either twin, which go to each twin that has them. The rates may
            have either twin's name. A glob, as in `no_decay`, must match in one of the models.

    Raises:
        AssertionError: With a table of what differs, and the keywords that mend it.
        ImportError: Unless both twins are installed.

    Warns:
        UserWarning: If a recurrent layer of torch trains a second bias, which Flax's lacks.

    Example:
        >>> params = {"up": {"kernel": jnp.ones((4, 8)), "bias": jnp.ones(8)}}
        >>> assert_same_update(params, nn.ModuleDict({"up": nn.Linear(4, 8)}), weight_decay=0.1)
    """
    __tracebackhide__ = True
    if lacking := [x for x in ("jax", "optax", "torch") if not importlib.util.find_spec(x)]:
        raise ImportError(
            f"assert_same_update runs both twins, and {lacking[0]} is not installed. Install "
            "muon-twins[jax,torch]."
        )
    from muon_parity.models import compare

    options |= {"jax_rules": jax_rules, "torch_rules": torch_rules}
    if failure := compare.failure(params, model, name_map, options):
        raise AssertionError(failure)
