"""Lets a stored run go on as it was routed."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import optax

from muon_core import migrations
from muon_core.interop.record import JAX
from muon_core.routing import (
    ADAMW,
    FROZEN,
    IN_OUT,
    MUON,
    OUT_IN,
    Facts,
    Param,
    Route,
    Router,
    fused,
)
from muon_core.routing.rules import Rule
from muon_jax.params import tree
from muon_jax.params.rules import from_tree
from muon_jax.state import State


def saved_rules(checkpoint: Any, rules: Mapping[str, Any] | None = None) -> dict[str, Rule]:
    """Returns the `rules` that give each parameter the rule that it was saved with.

    A state shows whether a parameter had Muon, AdamW or neither. Only an interop file also shows
    its matrices, and for anything else they come from `rules` or the defaults.

    Args:
        checkpoint: The path of an Orbax checkpoint, of Flax bytes or of an interop file; Flax
            bytes; or any tree that holds the state of `muon`, also as plain dicts.
        rules: The run's own rules, if it had any. Pass them here and do not merge the two dicts,
            where a saved "muon" could hide a `Matrix`.

    Raises:
        ValueError: If it holds no state of `muon`, or several that disagree.

    Example:
        >>> params = {"up": {"kernel": jnp.ones((4, 8))}}
        >>> saved_rules(muon(0.02, rules={"up.*": "adamw"}).init(params))
        {'up.kernel': 'adamw'}
    """
    rules = from_tree(rules)
    if isinstance(checkpoint, str | os.PathLike):
        if migrations.is_interop(checkpoint):
            return migrations.interop_rules(checkpoint, JAX, rules)
        is_file = os.path.isfile(checkpoint)
        checkpoint = pathlib.Path(checkpoint).read_bytes() if is_file else _orbax_tree(checkpoint)
    if isinstance(checkpoint, bytes):
        checkpoint = _flax_tree(checkpoint)

    states = [x for x in jax.tree.leaves(checkpoint, is_leaf=_is_state) if _is_state(x)]
    if not states:
        raise ValueError(
            "The checkpoint holds no state of muon_jax.muon. Give saved_rules one that has the "
            "optimizer's state, and not only the parameters."
        )
    found: dict[str, Rule] = {}
    for state in states:  # Under `optax.partition`, each masks the parameters of the others.
        for name, rule in _rules_in(state).items():
            if found.get(name, FROZEN) == FROZEN:
                found[name] = rule
            elif rule not in (FROZEN, found[name]):
                raise ValueError(
                    f"The checkpoint holds several states, and {name!r} has Muon in one and AdamW "
                    "in another. Restore it as a tree, and give saved_rules one optimizer's state."
                )
    return migrations.rules_for(found, rules)


def pickled_router(router: Router) -> Router:
    """Returns the router with which a transformation that version 1 or 2 pickled goes on."""
    is_first = "function" not in vars(router)
    kind = WholeMatrices if is_first or migrations.has_plain_rules(router) else WholeCells
    return kind(*(getattr(router, field.name) for field in dataclasses.fields(router)))


class WholeCells(Router):
    """Does not split a recurrent cell into its gates, as neither version did."""

    def decide(self, param: Param, conclusion: Facts, use_muon: bool | None) -> Route:
        """Routes one parameter."""
        if fused.is_stock(param.name):
            conclusion = dataclasses.replace(conclusion, split=None)
        return super().decide(param, conclusion, use_muon)


class WholeMatrices(WholeCells):
    """Reads a matrix by its layer alone, as version 1 did, and version 2 beside any rule."""

    def decide(self, param: Param, conclusion: Facts, use_muon: bool | None) -> Route:
        """Routes one parameter."""
        if len(param.shape) == 2:
            layout = IN_OUT if param.inputs_first or param.facts.is_lookup else OUT_IN
            conclusion = dataclasses.replace(conclusion, layout=layout, split=None)
        return super().decide(param, conclusion, use_muon)


def _is_state(node: Any) -> bool:
    """Also knows a state that was restored as dicts, which may lack the trees with no arrays."""
    if not isinstance(node, Mapping):
        return isinstance(node, State)
    return {"count", "skipped"} <= {*node} and bool({"momentum", "adam_mu", "slots"} & {*node})


def _rules_in(state: Any) -> dict[str, str]:
    fields = state._asdict() if isinstance(state, State) else state
    codes = (fields.get("slots") or {}).get("momentum_codes")
    trees = (MUON, fields.get("momentum")), (MUON, codes), (ADAMW, fields.get("adam_mu"))
    found, blanks = {}, set()
    for rule, slot in trees:
        for name, leaf in _leaves(slot).items():
            if _is_blank(leaf):
                blanks.add((name, type(leaf)))
            else:
                found[name] = rule
    for name, kind in blanks:
        if kind is type(None) and name not in found and (name, optax.MaskedNode) in blanks:
            raise ValueError(
                f"The state of {name!r} was dropped when it was restored for other rules. Give "
                "saved_rules the path of the checkpoint."
            )
    # Each format has its own way to store a masked array. Any other blank is no parameter.
    masks = {kind for name, kind in blanks if name in found} | {optax.MaskedNode}
    frozen = {name: FROZEN for name, kind in blanks if name and kind in masks}
    return dict(sorted((frozen | found).items()))


class _Empty:
    """A leaf in place of an empty dict."""


def _leaves(slot: Any) -> dict[str, Any]:
    def is_empty(node: Any) -> bool:
        return isinstance(node, Mapping) and not node

    return tree.leaves(
        jax.tree.map(lambda x: _Empty() if is_empty(x) else x, slot, is_leaf=is_empty)
    )


def _is_blank(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, optax.MaskedNode | _Empty)


def _flax_tree(data: bytes) -> Any:
    from flax import serialization

    try:
        return serialization.msgpack_restore(data)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "The checkpoint is neither Flax bytes nor an interop file. If it is a pickle that you "
            "trust, load it and give saved_rules the result."
        ) from error


def _orbax_tree(path: str | os.PathLike[str]) -> list[Any]:
    """Returns the structure of each item in a checkpoint, without reading any array."""
    import orbax.checkpoint as ocp
    from etils import epath

    folder = epath.Path(path if "://" in os.fspath(path) else os.path.abspath(path))
    if not folder.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    items = [x for x in (folder, *folder.iterdir()) if x.is_dir() and (x / "_METADATA").exists()]
    if not items:
        raise ValueError(f"{path} is no Orbax checkpoint. Give saved_rules the folder of one step.")
    return [ocp.PyTreeCheckpointHandler().metadata(item).tree for item in items]
