"""Stages a user's forward pass as a jaxpr, whatever framework holds its arrays."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from muon_core.tracing import Op
from muon_jax.params import facts, tree


class Source(NamedTuple):
    """What one argument of the jaxpr is.

    Attributes:
        op: Whether it is an input, a weight, or a constant such as a model's statistics.
        name: The name that rules know it by, if it is a weight to train.
    """

    op: Op
    name: str | None = None


# Returns what takes the place of an array in the call.
Swap = Callable[[Any, Source], Any]


def stage(
    function: Callable[..., Any], params: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[ClosedJaxpr, list[Source]]:
    """Returns the jaxpr of `function(params, *inputs, **keywords)`, and what each argument is."""
    known = names(params)
    if not known:
        raise ValueError(
            f"params holds no array of floats, in a {type(params).__name__}. Pass the tree that "
            "the optimizer's init gets, or its shapes."
        )
    given, arrays, sources = [*inputs, *keywords.values()], [], []
    has_others = sum(any(map(_is_example, jax.tree.leaves(x))) for x in given) > 1
    kinds = [Op.PARAMETER if has_others and _is_layers(x) else Op.INPUT for x in given]

    def record(x: Any, source: Source) -> Any:
        arrays.append(x)
        sources.append(source)
        return x

    def arguments(swap: Swap) -> tuple[Any, list[Any], dict[str, Any]]:
        own = _arrays(params).items()
        trained = {name: swap(x, Source(Op.PARAMETER, known.get(name))) for name, x in own}
        others = [_swap_all(x, swap, op) for x, op in zip(given, kinds, strict=True)]
        return _rebuild(params, trained, swap), others, trained

    def forward(*tracers: Any) -> list[Any]:
        remaining = iter(tracers)
        model, others, trained = arguments(lambda *_: next(remaining))
        args, kwargs = (
            others[: len(inputs)],
            dict(zip(keywords, others[len(inputs) :], strict=True)),
        )
        with _keras_scope(params, trained):
            return [*_results(function(model, *args, **kwargs), {})]

    arguments(record)
    try:
        jaxpr = jax.make_jaxpr(forward)(*arrays)
    except jax.errors.JAXTypeError as error:
        error.add_note(
            "muon_jax.trace makes every array abstract, as jax.jit does. If the function needs the "
            "values of an input, bind that input with functools.partial."
        )
        raise
    if not jaxpr.out_avals:
        raise ValueError("The function returned no array. Make it return its outputs or its loss.")
    return jaxpr, sources


def names(params: Any) -> dict[str, str]:
    """Maps the name of each array of floats to its path, as in Keras, if that is its alone."""
    found = facts.gather(tree.trainable(params))
    floats = [name for name, x in _arrays(params).items() if jnp.issubdtype(x.dtype, jnp.inexact)]
    paths = {name: (name in found and found[name].path) or name for name in floats}
    count = collections.Counter(paths.values())
    return {name: path if count[path] == 1 else name for name, path in paths.items()}


def _arrays(params: Any) -> dict[str, Any]:
    """Returns the arrays that the optimizer would get. Python's numbers stay as they are."""
    leaves = tree.leaves(tree.trainable(params))
    values = {name: x.value if tree.is_keras(x) else x for name, x in leaves.items()}
    return {name: x for name, x in values.items() if _is_array(x)}


def _is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct | jax.Ref)


def _is_example(x: Any) -> bool:
    """Says whether x is an array and no random key, of either kind."""
    return _is_array(x) and not (
        x.dtype == "uint32" or jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    )


def _is_nnx(x: Any) -> bool:
    return "Pytree" in tree.kinds(x, "flax.nnx")


def _rebuild(params: Any, trained: Mapping[str, Any], swap: Swap) -> Any:
    """Returns a copy of `params` that holds the `trained` arrays: `tree.trainable` undone."""

    def merge(old: Any, new: Any) -> Any:
        if tree.is_model(old, "flax.nnx"):
            from flax import nnx

            graph, _, *rest = nnx.split(old, nnx.Param, ...)
            return nnx.merge(graph, new, *_swap_all(rest, swap, Op.CONSTANT))
        return old if new is None or hasattr(old, "trainable_variables") else new

    filled = tree.replace(tree.trainable(params), trained)
    return jax.tree.map(merge, params, filled, is_leaf=lambda x: tree.is_model(x, "flax.nnx"))


def _swap_all(node: Any, swap: Swap, op: Op) -> Any:
    """Returns a copy of any tree with its arrays swapped. Flax marks those that are no inputs."""

    def visit(x: Any) -> Any:
        if _is_nnx(x):
            from flax import nnx

            graph, state = nnx.split(x)  # Unlike a pytree's copy, this keeps what is shared.
            return nnx.merge(graph, _swap_all(state, swap, op))
        if marked := _marked(x):
            return jax.tree.map(lambda x: swap(x, Source(marked)) if _is_array(x) else x, x)
        return swap(x, Source(op)) if _is_array(x) else x

    return jax.tree.map(visit, node, is_leaf=lambda x: _is_nnx(x) or bool(_marked(x)))


def _marked(x: Any) -> Op | None:
    kinds = tree.kinds(x, "flax.")
    is_linen = isinstance(x, Mapping) and isinstance(x.get("params"), Mapping)
    if is_linen or kinds & {"Param", "Partitioned"}:
        return Op.PARAMETER
    return Op.CONSTANT if "Variable" in kinds else None


def _is_layers(x: Any) -> bool:
    """Tells a tree of frozen weights from a batch: it is nested, has floats, and no batch axis."""
    arrays = [(path, y) for path, y in jax.tree.leaves_with_path(x) if _is_array(y) and y.shape]
    return (
        all(is_weight_type(y.dtype) for _, y in arrays)
        and any(len(path) > 1 for path, _ in arrays)
        and len({y.shape[0] for _, y in arrays}) > 1
    )


def is_weight_type(dtype: Any) -> bool:
    """Says whether weights come in a type: a float, or a quantized integer."""
    is_quantized = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 1
    return is_quantized or jnp.issubdtype(dtype, jnp.inexact)


def _keras_scope(params: Any, trained: Mapping[str, Any]) -> Any:
    """Makes Keras's variables read as the `trained` arrays, and keeps them from changing."""
    leaves = tree.leaves(tree.trainable(params))
    pairs = [(x, trained[name]) for name, x in leaves.items() if tree.is_keras(x)]
    return sys.modules["keras"].StatelessScope(pairs) if pairs else contextlib.nullcontext()


def _results(returned: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yields the traced arrays in a result, also from objects that are no pytrees."""
    for x in jax.tree.leaves(returned):
        if isinstance(x, jax.core.Tracer):
            yield x
        elif id(x) not in seen and not callable(x):
            seen[id(x)] = x
            yield from _results([*getattr(x, "__dict__", {}).values()], seen)
