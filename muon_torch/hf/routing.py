"""Routing rules for what a Hugging Face model's module types and names leave open."""

import glob
import warnings
from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from muon_torch import Matrix
from muon_torch.hf.layers import attention_layers, class_names, out_features, read_layout
from muon_torch.routing import clean_name

Rule = str | Matrix


def rules(model: nn.Module, *, per_head: bool = False) -> dict[str, Rule]:
    """Returns the routing rules of a `transformers` model, with or without PEFT adapters.

    Fused projections are split into the matrices that they hold, and each expert is a matrix of
    its own. Embeddings, heads, routers and the adapters on them go to AdamW. Parameters for
    which Muon's defaults are right get no rule.

    Args:
        model: The model.
        per_head: Orthogonalize each head of the query, key and value projections on its own.

    Returns:
        A rule for each exact parameter name, for `Muon(model, rules=...)` and `explain`.

    Raises:
        ValueError: If `per_head` is set and no attention layer has a known layout.
    """
    found: dict[Tensor, Rule] = {}
    for module in model.modules():
        found.update(_experts(module))
        if isinstance(rates := getattr(module, "A_log", None), nn.Parameter):
            found[rates] = "adamw"  # A state-space layer's decay rates, which only look like a map.
    for projection, split in (*_gated_projections(model), *_attention(model, per_head)):
        found.update(_split(projection, split))
    for module in _outer_layers(model):
        found.update({p: "adamw" for p in module.parameters() if p.ndim > 1})
    return {
        glob.escape(clean_name(name)): found[parameter]
        for name, parameter in model.named_parameters()
        if parameter in found
    }


def _experts(module: nn.Module) -> Iterator[tuple[Tensor, Rule]]:
    """Yields the rules of a module that stacks its experts' weights and biases."""
    if "DbrxExpertGLU" in class_names(module):  # Its experts are one above another.
        for parameter in module.parameters():
            yield parameter, Matrix(split=module.moe_num_experts)  # type: ignore[arg-type]
    transposed = getattr(module, "is_transposed", None)
    if "Llama4TextExperts" in class_names(module):  # It does not declare its layout.
        transposed = True
    if transposed is None:
        return
    inputs, outputs = (1, 2) if transposed else (2, 1)
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.ndim != 3:
            yield parameter, "adamw"
        elif name != "gate_up_proj":
            yield parameter, Matrix(inputs, outputs)
        elif getattr(module, "is_concatenated", True):
            yield parameter, Matrix(inputs, outputs, split=2)
        else:
            width = parameter.shape[outputs] // 2
            yield parameter, Matrix(inputs, outputs, split=(1, 1), interleave=width)


def _gated_projections(model: nn.Module) -> Iterator[tuple[nn.Module, Matrix]]:
    """Yields the dense layers that hold a gate and an up projection, one after the other."""
    for module in model.modules():
        name = "Wi" if "ModernBertMLP" in class_names(module) else "gate_up_proj"
        if out_features(projection := getattr(module, name, None)):
            yield projection, Matrix(split=2)  # type: ignore[misc]


def _attention(model: nn.Module, per_head: bool) -> Iterator[tuple[nn.Module, Matrix]]:
    """Yields the attention projections that are split, into parts or into heads."""
    layouts = {layer: read_layout(layer) for layer in attention_layers(model).values()}
    unknown = sorted({type(layer).__name__ for layer, layout in layouts.items() if not layout})
    problem = f"per_head=True, but the heads of {', '.join(unknown) or type(model).__name__}"
    remedy = "Give their projections rules of your own, such as Matrix(split=heads)."
    if per_head and not any(layouts.values()):
        raise ValueError(f"{problem} were not found. {remedy}")
    if per_head and unknown:
        warnings.warn(f"{problem} were not found and stay whole. {remedy}", stacklevel=3)
    for layer, layout in layouts.items():
        if layout is not None:
            for name, split in (layout.heads if per_head else layout.parts).items():
                yield layer.get_submodule(name), split


def _split(projection: nn.Module, split: Matrix) -> Iterator[tuple[Tensor, Rule]]:
    """Yields a split for each weight that has the projection's outputs: LoRA's B has them too."""
    for name, module in projection.named_modules():
        if (
            isinstance(module, nn.Linear | Conv1D)
            and out_features(module) == out_features(projection)
            and not name.startswith("lora_A")
        ):
            yield module.weight, split


def _outer_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the embeddings, output heads and routers: the layers that are not hidden."""
    for module in model.modules():
        if _is_embedding(module) or any(name.endswith("Router") for name in class_names(module)):
            yield module
        if hasattr(module, "experts"):
            names = ("gate", "router", "shared_expert_gate")
            yield from (child for name, child in module.named_children() if name in names)
        if isinstance(module, PreTrainedModel):
            yield from _heads(module)


def _is_embedding(module: nn.Module) -> bool:
    """Tells a table, or a block that embeds an input, unless a whole backbone does that work."""
    if any(name.endswith("Embeddings") for name in class_names(module)):
        return not any(isinstance(inner, PreTrainedModel) for inner in module.modules())
    return isinstance(getattr(module, "base_layer", module), nn.Embedding)


def _heads(model: PreTrainedModel) -> Iterator[nn.Module]:
    """Yields the layers that produce a task model's logits, over the vocabulary or the labels."""
    if isinstance(head := model.get_output_embeddings(), nn.Module):
        yield head
    backbone = set(model.base_model.modules())
    labels = getattr(model.config, "num_labels", None)
    for module in model.modules():
        if labels and module not in backbone and out_features(module) == labels:
            yield module
