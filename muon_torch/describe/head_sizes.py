"""Reads the size of the heads in each attention projection of a module, for `per_head`."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from muon_core.routing import Param, projections
from muon_core.routing.projections import Layer, Sizes
from muon_torch import private
from muon_torch.describe import layers, owners
from muon_torch.describe.attention import class_names, out_features
from muon_torch.placement import dtensor, megatron, stand_ins


def added(
    sources: Iterable[Any], described: Sequence[dict[Tensor, Param]]
) -> list[dict[Tensor, Param]]:
    """Adds the sizes to the facts of each group. A module that is in no source is looked up."""
    models = [source for source in sources if isinstance(source, nn.Module)]
    sizes = {x: found for model in models for x, found in gather(model).items()}
    given = {x for model in models for x in model.parameters()}
    loose = {stand_ins.held(x): x for group in described for x in group if x not in given}
    for model in owners.models(loose, False) if any(x.ndim > 1 for x in loose.values()) else ():
        for x, found in gather(stand_ins.unflattened(model)).items():
            sizes[loose.get(stand_ins.held(x), x)] = found

    def told(x: Tensor, param: Param) -> Param:
        facts = dataclasses.replace(param.facts, heads=sizes.get(x))
        return dataclasses.replace(param, facts=facts)

    return [{x: told(x, param) for x, param in group.items()} for group in described]


def gather(model: nn.Module) -> dict[Tensor, Sizes]:
    """Returns the sizes for each weight that has the outputs of a projection."""
    found: dict[Tensor, Sizes] = {}
    for module in reversed([*model.modules()]):  # Each comes after those inside it.
        if isinstance(base := getattr(module, "base_layer", None), nn.MultiheadAttention):
            # PEFT puts the adapter of the fused projection beside the whole layer.
            adapters = getattr(module, "lora_B", nn.Identity()).parameters()
            found |= dict.fromkeys(adapters, (base.head_dim,))
        is_attention = projections.is_attention(module)
        if not (is_attention or any(projections.parts(x) or x == "in_proj" for x in _held(module))):
            continue
        held = {name: x for name in _held(module) if (x := _writers(getattr(module, name)))}
        sides = {name: next(iter(x.values())) for name, x in held.items()}
        if " Attention " in megatron.kinds(module):
            sizes = _in_megatron(module.config)
        else:
            sizes = projections.head_sizes(module, sides, _is_divided(module))
        if is_attention and not sizes and found.keys().isdisjoint(module.parameters()):
            sizes = {name: () for name in held if not projections.is_output(name)}
        for name in sizes.keys() & held.keys():
            # Nothing shows which side of a bare matrix has the heads, but in torch's own layer.
            is_bare = isinstance(getattr(module, name), Tensor) and not name.endswith("proj_weight")
            for weight, own in held[name].items():
                is_clear = own.outputs == sides[name].outputs and not is_bare
                found.setdefault(weight, sizes[name] if is_clear else ())
    return found


def _held(module: nn.Module) -> list[str]:
    return [name for name, _ in (*private.own_parameters(module), *private.children(module))]


def _writers(layer: Any) -> dict[Tensor, Layer]:
    """Returns the matrices that may write a layer's outputs: its own, and its adapters'."""
    inside = layers.walk(layer) if isinstance(layer, nn.Module) else [("", layer, (nn.Identity(),))]
    found = {
        weight: sides
        for name, weight, modules in inside
        if weight.ndim > 1 and not re.search("(?i)lora_?(a|down)", name)
        if (sides := _sides(weight, modules[-1])).inputs > 1
    }
    if isinstance(layer, nn.Sequential):
        return dict([*found.items()][-1:])
    return {x: sides for x, sides in found.items() if sides.outputs == out_features(layer)} or found


def _sides(weight: Tensor, owner: nn.Module) -> Layer:
    outputs, inputs = dtensor.source_of(weight).shape[:2]
    return Layer(inputs, outputs) if "Conv1D" in class_names(owner) else Layer(outputs, inputs)


def _is_divided(module: nn.Module) -> bool:
    """Tensor parallelism cuts the inputs of the output projection, or marks the weights."""
    return any(
        getattr(x, "tensor_model_parallel", False)
        or (isinstance(x, DTensor) and any(place.is_shard(1) for place in x.placements))
        for x in module.parameters()
    )


def _in_megatron(config: Any) -> dict[str, Sizes]:
    if not config.multi_latent_attention:
        return dict.fromkeys(("linear_qkv", "linear_q", "linear_kv"), (config.kv_channels,))
    query = (config.qk_head_dim + config.qk_pos_emb_head_dim,)
    latent = config.qk_head_dim, config.v_head_dim
    return {"linear_q_proj": query, "linear_q_up_proj": query, "linear_kv_up_proj": latent}
