"""Checks that the rest of an Optax chain does not defeat the update."""

import contextvars
import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax

from muon_jax import private
from muon_jax.params import tree

_CALLS = ("jit", "closed_call", "custom_jvp_call", "remat2", "checkpoint")
_COPIES = ("convert_element_type", "copy", "reshard", "sharding_constraint", "stop_gradient")

# The one keyword whose update may be multiplied later, since the rounding can allow for that.
_ROUNDING = "stochastic_rounding"
_NO_ROUNDING = f"Or pass {_ROUNDING}=False, which loses steps too small for half precision."

_UNREADABLE = (
    "{} needs muon's update to reach the weights as it is, and muon cannot check that in a chain "
    "of Optax {}. Make sure that muon is last in its chain, or upgrade muon-twins."
)

# Set while the rest of a chain is traced. A `muon` in it makes its own checks when it really runs.
_PROBING = contextvars.ContextVar("probing", default=False)


class _Fate(enum.IntEnum):
    """What a value in a program has to do with our update."""

    UNRELATED = 0
    INTACT = 1
    SCALED = 2
    CHANGED = 3


def check_followers(needs: Mapping[str, str], warn: Callable[[str], None]) -> dict[str, jax.Array]:
    """Raises if a later member of a chain computes with an update that has to arrive as it is.

    A member may pass an update on, cast it, or put something else in its place, as `optax.freeze`
    and `optax.zero_nans` do. If only the rounding is at stake, it may also multiply it.

    Args:
        needs: For each parameter whose update must arrive as it is, the keyword that needs that.
        warn: Gets a message if a chain cannot be checked.

    Returns:
        The factor of each update that will be multiplied.
    """
    factors: dict[str, jax.Array] = {}
    if not needs or _PROBING.get():
        return factors
    for chain in private.running_chains():
        if chain is None:
            warn(_UNREADABLE.format(next(iter(needs.values())), optax.__version__))
        if chain is None or not chain.after:
            continue
        arrays = tree.arrays(chain.updates)
        # A wrapper between the chain and us may have renamed the parameters.
        marked = {name: x for name, x in arrays.items() if name in needs} or arrays
        rest = functools.partial(_rest_of, chain)
        try:
            program = jax.make_jaxpr(rest)(marked)
        except Exception as error:  # A member that runs only outside jit may raise anything.
            _cannot_check([*needs.values()], error, warn)
            continue
        fates = _follow(program.jaxpr, [_Fate.INTACT] * len(marked))
        scaled = []
        for name, fate in zip(sorted(marked), fates, strict=True):  # JAX sorts a dict's keys.
            if fate == _Fate.SCALED and needs.get(name) == _ROUNDING:
                scaled.append(name)
            elif fate > _Fate.INTACT:
                raise _refusal(name if name in needs else next(iter(needs)), needs)
        ones = rest(jax.tree.map(jnp.ones_like, marked)) if scaled else {}
        factors |= {name: factors.get(name, 1) * ones[name].astype(float) for name in scaled}
    return factors


def _refusal(name: str, needs: Mapping[str, str]) -> ValueError:
    return ValueError(
        f"A later transformation in the chain changes the update of {name!r}, and {needs[name]} "
        "needs it to reach the weights as it is. Put muon last, and give any factor or schedule "
        "to its learning_rate or lr_scale." + f" {_NO_ROUNDING}" * (needs[name] == _ROUNDING)
    )


def _cannot_check(keywords: Sequence[str], error: Exception, warn: Callable[[str], None]) -> None:
    keyword = _ROUNDING if _ROUNDING in keywords else keywords[0]
    message = (
        f"{keyword} needs muon's update to reach the weights as it is, and the rest of the chain "
        f"cannot be traced to check that ({type(error).__name__}). Put muon last."
    )
    if keyword == _ROUNDING:  # It is on without being asked for, so a warning is not enough.
        raise ValueError(f"{message} {_NO_ROUNDING}") from error
    warn(message)


def check_unused_maxima(max_logits: Any, model: Any, warn: Callable[[str], None]) -> None:
    """Objects to `max_logits` that came to a `muon` without `qk_clip`.

    Optax hands extra arguments to every member of a chain or partition. So this raises only if the
    maxima are for a layer that is all ours, and nothing else in the chain gets them.
    """
    if max_logits is None or _PROBING.get():
        return
    batches = max_logits if isinstance(max_logits, list | tuple) else [max_logits]
    is_named = all(isinstance(batch, Mapping) for batch in batches)
    layers = {str(layer) for batch in batches for layer in batch} if is_named else {""}
    masked = {*tree.masked(model)}  # A mask may hide a single array, or a module with many layers.
    unclaimed = {x for x in layers - _modules(masked) if masked.isdisjoint({x, *_modules([x])})}
    if not unclaimed:
        return
    is_shared = any(map(_may_share_inputs, private.running_chains()))
    message = "update got max_logits, but qk_clip is None. Pass qk_clip to muon"
    if is_named and not is_shared and unclaimed & _modules(tree.arrays(model)):
        raise ValueError(f"{message}, or leave max_logits out.")
    warn(f"{message}, unless another transformation uses them: this one clips nothing.")


def _may_share_inputs(chain: private.Chain | None) -> bool:
    if chain is None:
        return True
    return any(map(private.takes_inputs, (*chain.before, *(update for update, _ in chain.after))))


def _modules(names: Collection[str]) -> set[str]:
    """Returns the name of every module that holds one of these parameters."""
    paths = (name.split(".") for name in names)
    return {".".join(path[:end]) for path in paths for end in range(len(path))}


def _rest_of(chain: private.Chain, ours: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Returns what the rest of a chain makes of these updates."""
    updates, token = tree.replace(chain.updates, ours), _PROBING.set(True)
    try:
        for update, state in chain.after:
            updates, _ = update(updates, state, chain.params, **chain.inputs)
    finally:
        _PROBING.reset(token)
    results = tree.arrays(updates)
    return {name: results[name] for name in ours}


def _follow(program: Any, inputs: Sequence[_Fate]) -> list[_Fate]:
    """Returns the fates of a jaxpr's results, given those of its arguments."""
    program = getattr(program, "jaxpr", program)
    known = dict(zip(program.invars, inputs, strict=True))

    def fate(x: Any) -> _Fate:
        return _Fate.UNRELATED if _is_literal(x) else known.get(x, _Fate.UNRELATED)

    for step in program.eqns:
        kind, given = step.primitive.name, [*map(fate, step.invars)]
        if not any(given):
            continue
        if kind in _CALLS:
            results = _follow(step.params.get("jaxpr") or step.params["call_jaxpr"], given)
        elif kind == "cond":
            branches = (_follow(branch, given[1:]) for branch in step.params["branches"])
            results = [*map(max, zip(*branches, strict=True))]
        elif kind == "select_n":
            results = [max(given[1:])]
        elif kind in _COPIES or (kind == "mul" and any(map(_is_one, step.invars))):
            results = [max(given)]
        elif (kind == "mul" and not all(given)) or (kind in ("div", "neg") and not any(given[1:])):
            results = [max(*given, _Fate.SCALED)]
        else:
            results = [_Fate.CHANGED] * len(step.outvars)
        known.update(zip(step.outvars, results, strict=True))
    return [*map(fate, program.outvars)]


def _is_literal(x: Any) -> bool:
    return isinstance(x, jax.extend.core.Literal)


def _is_one(x: Any) -> bool:
    return _is_literal(x) and bool(np.all(np.asarray(x.val) == 1))
