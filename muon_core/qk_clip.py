"""QK-Clip (arXiv 2507.20534): which rows of which parameters each head's factor scales."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from muon_core.errors import bad_value, nearest
from muon_core.matrix import Matrix, View
from muon_core.options import check_count, check_flag
from muon_core.routing import FROZEN, Route, globs, names
from muon_core.routing.module_tree import ancestors

MaxLogits = Mapping[str, Any] | Sequence[Mapping[str, Any]]

NO_MAXIMA = (
    "qk_clip is set, but this step got no max_logits, so it cannot clip. Pass "
    "max_logits={layer: the largest logit of each head}, or {} to skip clipping on purpose."
)


@dataclasses.dataclass(frozen=True)
class Attention:
    """The query and key projections of an attention layer, for `QKClip`.

    Projections are named relative to the layer; their `weight`, `kernel` or `w` is clipped, with
    its bias.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key heads, if query heads share them.
        query: The query projection.
        key: The key projection. If it has "kv" in its name, the values may follow the keys in it.
        qkv: The fused projection, in place of `query` and `key`. Its outputs are all queries, then
            all keys, then all values.
        interleaved: Whether the fused outputs are instead the queries, key and value of one key
            head after another.
        rotary_dim: For latent attention, the size of the rotary part of a query head. Each head
            of `query` is then (content, rotary), and each of `key` (content, value).
    """

    heads: int
    kv_heads: int | None = None
    query: str | None = None
    key: str | None = None
    qkv: str | None = None
    interleaved: bool = False
    rotary_dim: int = 0

    def __post_init__(self) -> None:
        check_count("heads", self.heads)
        check_flag("interleaved", self.interleaved)
        if self.kv_heads is not None and self.heads % check_count("kv_heads", self.kv_heads):
            raise bad_value("kv_heads", self.kv_heads, f"a divisor of heads={self.heads}")
        given = [isinstance(name, str) for name in (self.query, self.key, self.qkv)]
        if given not in ([True, True, False], [False, False, True]):
            raise ValueError(f"{self} must name its projections: give query and key, or qkv.")
        if self.qkv is None and (self.query == self.key or self.interleaved):
            raise ValueError(f"{self} describes a fused projection. Name it in qkv.")
        if self.rotary_dim:
            check_count("rotary_dim", self.rotary_dim)
            if self.qkv or self.kv_heads not in (None, self.heads):
                raise ValueError(
                    f"{self} has a rotary_dim, which is for latent attention. Give query and key, "
                    "and no kv_heads."
                )


@dataclasses.dataclass(frozen=True)
class QKClip:
    """Shrinks the query and key weights of heads whose logits grow too large.

    After the update, a head whose largest logit S exceeds the threshold has its logits scaled by
    threshold / S. Heads that share a key are scaled together, by their largest S. Where a norm
    follows the projections, scaling them changes nothing.

    Attributes:
        layers: Globs over the names of attention modules, and how each is built.
        threshold: The largest logit to allow.

    Example:
        >>> clip = QKClip({"blocks.*.attn": Attention(heads=8, query="q_proj", key="k_proj")})
    """

    layers: Mapping[str, Attention]
    threshold: float = 100.0

    def __post_init__(self) -> None:
        layers: Any = self.layers
        if isinstance(layers, Mapping) and any(map(_is_spelt_out, layers.values())):
            layers = {k: Attention(**x) if _is_spelt_out(x) else x for k, x in layers.items()}
            object.__setattr__(self, "layers", layers)
        if not (isinstance(layers, Mapping) and all(type(a) is Attention for a in layers.values())):
            raise bad_value("layers", layers, "a dict from globs over module names to Attention")
        if not (isinstance(self.threshold, numbers.Real) and 0 < self.threshold < math.inf):
            raise bad_value("threshold", self.threshold, "a finite number above 0")


def _is_spelt_out(layer: Any) -> bool:
    """Knows an `Attention` that Hydra has turned into a dict of all its fields."""
    return isinstance(layer, Mapping) and {*layer} == {*Attention.__dataclass_fields__}


class Target(NamedTuple):
    """A parameter to scale: output row i takes entry `rows[i]` of its layer's `factors`."""

    name: str
    view: View
    rows: np.ndarray


class Layer(NamedTuple):
    """One attention layer, or a scanned stack of them, whose maxima have `shape`."""

    shape: tuple[int, ...]
    kv_heads: int
    targets: tuple[Target, ...]


def find_layers(clip: Any, routes: Sequence[Route], strict: bool) -> dict[str, Layer]:
    """Matches a `QKClip` against a model, and raises where they do not fit."""
    if not isinstance(clip, QKClip):
        raise bad_value("qk_clip", clip, "a QKClip, or None")
    by_name = {_dotted(route.param.name): route for route in routes}
    modules = dict.fromkeys(m for route in routes for m in [*ancestors(route.param.name)][::-1])
    holders = {*map(_dotted, modules), *(name.removesuffix("_weight") for name in by_name)}
    layers: dict[str, Layer] = {}
    for glob, attention in clip.layers.items():
        first = attention.qkv or attention.query or ""
        found = [
            m
            for m in modules
            if globs.matches(glob, [m]) and _dotted(names.child(m, first)) in holders
        ]
        if strict and not found:
            raise ValueError(
                f"qk_clip has {glob!r}, which matches no module that holds a {first!r}. The "
                f"nearest modules are {nearest(names.child(glob, first), modules)}. Correct the "
                "names, or pass strict_rules=False if this optimizer holds only part of the model."
            )
        layers |= {m: _layer(m, attention, by_name) for m in found if m not in layers}
    return layers


def micro_batches(max_logits: Any, layers: Mapping[str, Layer]) -> dict[str, list[Any]]:
    """Validates `max_logits` and returns each layer's maxima, one array for each micro-batch."""
    if max_logits is None:
        if layers:
            raise ValueError(NO_MAXIMA)
        return {}
    batches = [max_logits] if isinstance(max_logits, Mapping) else max_logits
    if not (isinstance(batches, Sequence) and all(isinstance(b, Mapping) for b in batches)):
        raise bad_value("max_logits", max_logits, "a dict from layer names to maxima, or a list")
    found: dict[str, list[Any]] = {}
    for name, maxima in (item for batch in batches for item in batch.items()):
        if name not in layers:
            raise ValueError(
                f"max_logits has {name!r}, which is no layer of qk_clip. The nearest layers are "
                f"{nearest(str(name), layers)}. Correct the name, or add the layer to qk_clip."
            )
        if (shape := tuple(np.shape(maxima))) != layers[name].shape:
            raise ValueError(
                f"max_logits[{name!r}] has shape {shape}. Give one maximum for each query head, "
                f"in shape {layers[name].shape}."
            )
        found.setdefault(name, []).append(maxima)
    return found


def factors(maxima: Any, layer: Layer, threshold: float, xp: Any) -> Any:
    """Returns sqrt(g) for each key head, then g for each, then 1, from finite `maxima`."""
    worst = xp.amax(maxima.reshape(*layer.shape[:-1], layer.kv_heads, -1), axis=-1)
    g = xp.where(worst > threshold, threshold / worst.clip(min=threshold), 1.0)
    return xp.concatenate([xp.sqrt(g), g, xp.ones_like(g[..., :1])], axis=-1)


def _layer(module: str, attention: Attention, routes: Mapping[str, Route]) -> Layer:
    projections = [attention.qkv] if attention.qkv else [attention.query, attention.key]
    weights = [_weight(_dotted(names.child(module, name or "")), routes) for name in projections]
    views = [_layer_view(weight) for weight in weights]
    kv_heads = attention.kv_heads or attention.heads
    rows = _rows(attention, kv_heads, [view.fan_out for view in views])
    # Flax keeps the heads on an axis of their own, which then has to agree too.
    counted = [v.sizes(v.outputs)[0] for v in views if len(v.outputs) == 2 and not attention.qkv]
    is_alike = len({view.sizes(view.batch) for view in views}) == 1
    expected = [attention.heads, kv_heads][: len(counted)]
    if rows is None or counted != expected or not is_alike:
        shapes = " and ".join(f"{w.param.name!r} of shape {w.param.shape}" for w in weights)
        raise ValueError(f"{attention} does not fit {shapes}. Correct the head counts.")

    targets = []
    for weight, view, picks in zip(weights, views, rows, strict=True):
        targets.append(Target(weight.param.name, view, picks))
        if bias := routes.get(_bias_name(_dotted(weight.param.name))):
            targets.append(Target(_trained(bias).param.name, _bias_view(bias, view), picks))
    return Layer((*views[0].sizes(views[0].batch), attention.heads), kv_heads, tuple(targets))


def _rows(attention: Attention, kv_heads: int, outputs: list[int]) -> list[np.ndarray] | None:
    """Returns the `Target.rows` of each projection, or None if the heads do not fit `outputs`."""
    group = attention.heads // kv_heads
    root = np.arange(kv_heads)[:, None]
    whole, one = root + kv_heads, np.full_like(root, 2 * kv_heads)

    def per_head(*blocks: tuple[np.ndarray, int]) -> np.ndarray:
        return np.hstack([np.repeat(factor, max(size, 0), 1) for factor, size in blocks]).ravel()

    if attention.qkv:
        dim = outputs[0] // (attention.heads + 2 * kv_heads)
        blocks = [(root, group * dim), (root, dim), (one, dim)]
        rows = [per_head(*blocks) if attention.interleaved else np.hstack([*map(per_head, blocks)])]
    else:
        dim = outputs[0] // attention.heads - attention.rotary_dim
        values = outputs[1] // kv_heads - dim if attention.rotary_dim else 0
        query = per_head((root, group * dim), (whole, attention.rotary_dim))
        rows = [query, per_head((root, dim), (one, values))]
        if "kv" in (attention.key or "") and outputs[1] == 2 * len(rows[1]):
            rows[1] = np.hstack([rows[1], per_head((one, dim))])
    return rows if dim > 0 and [len(picks) for picks in rows] == outputs else None


def _weight(projection: str, routes: Mapping[str, Route]) -> Route:
    for leaf in (".weight", ".kernel", ".w", "_weight"):  # The last is torch's `in_proj_weight`.
        if route := routes.get(projection + leaf):
            if _trained(route).view is None:
                raise ValueError(
                    f"qk_clip cannot tell the outputs of {route.param.name!r}. Give it a Matrix "
                    "rule with inputs and outputs."
                )
            return route
    raise ValueError(
        f"qk_clip names the projection {projection!r}, which has no weight, kernel or w. The "
        f"nearest parameters are {nearest(projection, routes)}. Correct the name."
    )


def _layer_view(route: Route) -> View:
    """Prefers a recognised layer's own axes, since a rule may have made a batch of its heads."""
    param = route.param
    view = route.matrix_view
    if route.stacked is None:
        layout = route.layout if route.layer and (view.batch or param.facts.layer) else None
        return View.of(param.name, param.shape, layout) if layout else view
    fused = tuple(axis for axis in view.batch if axis not in route.stacked)
    return View.of(param.name, param.shape, Matrix(view.inputs, fused + view.outputs))


def _dotted(name: str) -> str:
    return name.replace("/", ".")  # Haiku separates modules with slashes.


def _bias_name(weight: str) -> str:
    return re.sub("w$", "b", re.sub("(weight|kernel)$", "bias", weight))


def _trained(route: Route) -> Route:
    if route.rule == FROZEN or not route.param.trainable:
        raise ValueError(
            f"qk_clip would change {route.param.name!r}, which is frozen. Train it, or leave its "
            "layer out of qk_clip."
        )
    return route


def _bias_view(bias: Route, weight: View) -> View:
    """Reads a bias as its weight without inputs. Scanning stacks both on the same axis."""
    shape = bias.param.shape
    for batch in (weight.batch, tuple(range(len(weight.batch)))):
        outputs = tuple(axis for axis in range(len(shape)) if axis not in batch)
        view = View(shape, outputs, (), (weight.fan_out,))
        if (
            all(axis < len(shape) for axis in batch)
            and view.sizes(batch) == weight.sizes(weight.batch)
            and math.prod(view.sizes(outputs)) == weight.fan_out
        ):
            return view
    raise ValueError(
        f"qk_clip cannot match {bias.param.name!r} of shape {shape} to the {weight.fan_out} "
        "outputs of its weight. Check the weight's Matrix rule."
    )


def check_heads(query: Sequence[int], key: Sequence[int], head_axis: int) -> None:
    """Raises unless queries and keys of these shapes can attend."""
    if not (
        len(query) == len(key) == 4
        and (query[0], query[3]) == (key[0], key[3])
        and query[head_axis] % key[head_axis] == 0
    ):
        layout = "length, heads" if head_axis == 2 else "heads, length"
        raise ValueError(
            f"query has shape {tuple(query)} and key {tuple(key)}. Give both as (batch, {layout}, "
            "dim), with query heads a multiple of key heads."
        )
