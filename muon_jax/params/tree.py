"""Pytrees as dicts from dotted names to leaves."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax


def is_sparse(x: Any) -> bool:
    """Says whether x is one of JAX's sparse arrays, which are pytrees."""
    return type(x).__module__.startswith("jax.experimental.sparse")


def kinds(node: Any, package: str) -> set[str]:
    """Returns the names of a node's classes that come from a package, without importing it."""
    return {kind.__name__ for kind in type(node).__mro__ if kind.__module__.startswith(package)}


def is_keras(x: Any) -> bool:
    """Says whether x is a variable of Keras, which holds an array and is no pytree."""
    return type(x).__module__.startswith("keras.") and hasattr(x, "path")


def _is_leaf(x: Any) -> bool:
    return x is None or isinstance(x, optax.MaskedNode) or is_sparse(x)


def leaves(tree: Any) -> dict[str, Any]:
    """Returns every leaf by name, None and masked ones too, so that masking renames nothing."""
    flat = jax.tree.leaves_with_path(tree, is_leaf=_is_leaf)
    paths = [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path, _ in flat]
    leaves_under = collections.Counter(path[:n] for path in paths for n in range(len(path)))
    named = {}
    for path, (_, leaf) in zip(paths, flat, strict=True):
        # Flax's boxes add a lone "value". Beside a query and a key it is a name, and stays.
        while len(path) > 1 and path[-1] == "value" and leaves_under[path[:-1]] == 1:
            path = path[:-1]
        name = ".".join(path[1:] if path[:1] == ("params",) else path)
        if name in named:
            raise ValueError(f"Two parameters have the name {name!r}. Rename one of them.")
        named[name] = leaf
    return named


def arrays(tree: Any) -> dict[str, Any]:
    """Returns the leaves that are arrays or numbers, by name."""
    return {
        name: leaf.value
        if is_keras(leaf)
        else leaf
        if hasattr(leaf, "dtype")
        else jnp.asarray(leaf)
        for name, leaf in leaves(tree).items()
        if isinstance(leaf, int | float | complex)
        or (hasattr(leaf, "shape") and not callable(leaf))
    }


def masked(tree: Any) -> list[str]:
    """Lists the names of the leaves that Optax has masked."""
    return [name for name, leaf in leaves(tree).items() if isinstance(leaf, optax.MaskedNode)]


def replace(tree: Any, new: Mapping[str, Any], mask_rest: bool = False) -> Any:
    """Returns `tree` with the leaves that `new` names replaced, and the rest kept or masked."""
    return jax.tree.unflatten(
        jax.tree.structure(tree, is_leaf=_is_leaf),
        [
            new.get(name, optax.MaskedNode() if mask_rest and leaf is not None else leaf)
            for name, leaf in leaves(tree).items()
        ],
    )


def is_model(x: Any, package: str) -> bool:
    """Says whether x is a module of "flax.nnx" or of "equinox"."""
    return "Module" in kinds(x, package)


def trainable(models: Any) -> Any:
    """Leaves out what whole models hold beside their parameters, wherever in a tree they are."""

    def of(model: Any) -> Any:
        if is_model(model, "flax.nnx"):
            from flax import nnx

            return nnx.state(model, nnx.Param)
        if is_model(model, "equinox"):
            return jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, model)
        return getattr(model, "trainable_variables", model)  # Keras

    return jax.tree.map(
        of, models, is_leaf=lambda x: is_model(x, "flax.nnx") or is_model(x, "equinox")
    )
