"""Gathers what a module's types and declarations say of each of its parameters."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from muon_core.matrix import Matrix
from muon_core.routing import IN_OUT, Facts, globs, names
from muon_core.routing.records import EXPERTS
from muon_torch import private
from muon_torch.describe import by_type, declared, layers, sequences
from muon_torch.placement import dtensor, megatron

Found = Iterator[tuple[Tensor, dict[str, Any]]]

# Torch has no scanned layers.
NO_FACTS = Facts(stacked=())
MEGATRON, EXPERT_ADAPTER = "Megatron's linear layer", "adapter of experts"


def gather(model: nn.Module) -> dict[Tensor, Facts]:
    """Returns the facts of each parameter.

    What the model declares overrules a layer's type, but a norm or a table stays what it is.
    """
    found: dict[Tensor, Facts] = {}
    for name, tensor, modules in layers.walk(model):
        facts = by_type.read(name, dtensor.source_of(tensor).shape, modules)
        if tensor not in found:
            classes = tuple(layers.class_of(module).__name__ for module in modules)
            found[tensor] = dataclasses.replace(
                facts, stacked=(), modules=classes, order=len(found)
            )
        elif facts.is_lookup:
            layout = found[tensor].layout or facts.layout
            found[tensor] = dataclasses.replace(
                found[tensor], role=facts.role, layout=layout, layer=None
            )
    settled = {x for x, facts in found.items() if facts.is_lookup or facts.role in names.UNDECAYED}
    sources = _by_experts, _by_expert_adapters, _by_projections, _by_declaration, _by_megatron
    for source in *sources, sequences.feeding:
        for tensor, fields in source(model):
            if tensor in found:
                kept: dict[str, Any] = {"role": found[tensor].role} if tensor in settled else {}
                found[tensor] = dataclasses.replace(found[tensor], **fields | kept)
    return found


def _by_experts(model: nn.Module) -> Found:
    for module in model.modules():
        for tensor, matrix in declared.experts(module):
            if matrix is None:
                yield tensor, {"role": names.BIAS}
                continue
            layout = None if matrix.inputs is None else Matrix(matrix.inputs, matrix.outputs)
            split = Matrix(split=matrix.split, interleave=matrix.interleave)
            yield tensor, {"layer": EXPERTS, "layout": layout, "split": split}


def _by_expert_adapters(model: nn.Module) -> Found:
    """PEFT puts the experts' A one above another, and alternates the columns of their B.

    Only outputs can be split, so each B is read as its transpose.
    """
    for module in model.modules():
        if hasattr(module, "lora_A") and (count := getattr(module, "num_experts", 1)) > 1:
            adapters: Any = module
            for a, b in zip(adapters.lora_A.values(), adapters.lora_B.values(), strict=True):
                columns = Matrix(split=count, interleave=a.out_features // count)
                yield a.weight, {"layer": EXPERT_ADAPTER, "split": Matrix(split=count)}
                yield b.weight, {"layer": EXPERT_ADAPTER, "split": columns, "layout": IN_OUT}


def _by_projections(model: nn.Module) -> Found:
    for projection, split in (*declared.gated_projections(model), *declared.fused_attention(model)):
        yield from ((weight, {"split": split}) for weight in declared.split_weights(projection))


def _by_declaration(model: nn.Module) -> Found:
    # Only in Transformers is a block named "Embeddings" sure to be the model's input.
    is_pretrained = any(map(declared.is_pretrained, model.modules()))
    for module in model.modules():
        outer = [(head, names.HEAD) for head in declared.heads(module)]
        is_stock = declared.is_pretrained(module) and module.__module__.startswith("transformers.")
        if outer or is_stock:
            yield from ((x, {"has_declared_heads": True}) for x in module.parameters())
        if is_pretrained and declared.is_embedding(module):
            outer.append((module, names.EMBEDDING))
        if any(name.endswith("Router") for name in declared.class_names(module)):
            outer.append((module, names.ROUTER))
        if exempt := declared.answer(module, "no_weight_decay"):
            yield from _undecayed(module, [x for name in exempt for x in (name, f"{name}.*")])
        for layer, role in outer:
            yield from ((x, {"role": role}) for x in layer.parameters() if x.ndim > 1)


def _by_megatron(model: nn.Module) -> Found:
    """A fused QKV has blocks of (q, k, v) for each query group, or (q, gate, k, v) if gated."""
    for module in model.modules():
        kind, splits = megatron.kinds(module), {}
        if megatron.is_gated(module):
            splits["linear_fc1"] = Matrix(split=2)
        if " SelfAttention " in kind:
            config: Any = module.config
            key = config.kv_channels
            query = key * config.num_attention_heads // config.num_query_groups
            blocks = (query,) * (1 + config.attention_output_gate) + (key, key)
            splits["linear_qkv"] = Matrix(split=blocks, interleave=config.num_query_groups)
        if " CrossAttention " in kind:
            config = module.config
            splits["linear_kv"] = Matrix(split=2, interleave=config.num_query_groups)
        for name, split in splits.items():
            weights = private.own_parameters(getattr(module, name, nn.Identity()))
            yield from ((x, {"split": split}) for leaf, x in weights if leaf.startswith("weight"))
        for weight in (x for x in module.parameters(recurse=False) if x.ndim == 2):
            if " VocabParallelEmbedding " in kind:
                yield weight, {"role": names.EMBEDDING}
            elif getattr(weight, "is_embedding_or_output_parameter", False):
                yield weight, {"role": names.HEAD}
            elif "Linear " in kind:
                yield weight, {"layer": MEGATRON, "layout": Matrix(1, 0)}


def _undecayed(model: nn.Module, exempt: list[str]) -> Found:
    """What a model exempts from decay is a table, unless it is the weight of a layer."""
    index = globs.Globs(exempt)
    for name, tensor, modules in layers.walk(private.uncompiled(model)):
        if index.first([name]) is not None:
            is_layer = tensor.ndim < 2 or by_type.read(name, tuple(tensor.shape), modules).layer
            yield tensor, {"undecayed": True} | ({} if is_layer else {"role": names.TABLE})
