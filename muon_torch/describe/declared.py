"""What a model says of its own parameters, in the ways of Transformers, timm and PEFT.

Classes are known by name, so that none of those libraries is imported. `muon_torch.hf.rules` is
written from the same functions, so a change here changes its result too.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from muon_core.matrix import Matrix
from muon_core.routing.names import EMBEDDING, HEAD, ROUTER
from muon_torch.describe.attention import (
    attention_layers,
    class_names,
    out_features,
    read_projections,
)


def experts(module: Any) -> Iterator[tuple[Tensor, Matrix | None]]:
    """Yields the matrices of a module that stacks its experts' weights, and None for the biases."""
    if "DbrxExpertGLU" in class_names(module):  # Its experts are one above another.
        for parameter in module.parameters():
            yield parameter, Matrix(split=module.moe_num_experts)
    transposed = getattr(module, "is_transposed", None)
    if "Llama4TextExperts" in class_names(module):  # It does not declare its layout.
        transposed = True
    if transposed is None:
        return
    inputs, outputs = (1, 2) if transposed else (2, 1)
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.ndim != 3:
            yield parameter, None
        elif name != "gate_up_proj":
            yield parameter, Matrix(inputs, outputs)
        # GPT-OSS interleaves its gate and up, but in Transformers 5.3 it does not say so.
        elif getattr(module, "is_concatenated", "GptOssExperts" not in class_names(module)):
            yield parameter, Matrix(inputs, outputs, split=2)
        else:
            width = parameter.shape[outputs] // 2
            yield parameter, Matrix(inputs, outputs, split=(1, 1), interleave=width)


def gated_projections(model: nn.Module) -> Iterator[tuple[Any, Matrix]]:
    """Yields the dense layers that hold a gate and an up projection, one after the other."""
    for module in model.modules():
        name = "Wi" if "ModernBertMLP" in class_names(module) else "gate_up_proj"
        if out_features(projection := getattr(module, name, None)):
            yield projection, Matrix(split=2)


def fused_attention(model: nn.Module) -> Iterator[tuple[nn.Module, Matrix]]:
    """Yields the attention projections that hold several matrices."""
    for layer in attention_layers(model).values():
        if layout := read_projections(layer):
            yield from ((layer.get_submodule(name), x) for name, x in layout.parts.items())


def split_weights(projection: nn.Module) -> Iterator[Tensor]:
    """Yields each weight that has a projection's outputs. LoRA's B has them too."""
    for name, module in projection.named_modules():
        is_dense = isinstance(module, nn.Linear) or "Conv1D" in class_names(module)
        has_outputs = is_dense and out_features(module) == out_features(projection)
        if has_outputs and not name.startswith("lora_A"):
            yield module.weight  # type: ignore[misc]


def outer_layers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields the layers that are not hidden, each with its role."""
    for module in model.modules():
        if _is_embedding(module):
            yield module, EMBEDDING
        if any(name.endswith("Router") for name in class_names(module)):
            yield module, ROUTER
        if hasattr(module, "experts"):
            names = ("gate", "router", "shared_expert_gate")
            yield from ((child, ROUTER) for name, child in module.named_children() if name in names)
        if is_pretrained(module):
            yield from ((head, HEAD) for head in _heads(module))


def is_pretrained(module: nn.Module) -> bool:
    """Says whether a module is a whole model of Transformers."""
    return "PreTrainedModel" in class_names(module)


def is_stock(module: nn.Module) -> bool:
    """Says whether a module is a whole model that Transformers itself defines."""
    return is_pretrained(module) and type(module).__module__.startswith("transformers.")


def heads(module: nn.Module) -> list[nn.Module]:
    """Lists the heads that a module names, in the ways of timm and Transformers."""
    answers = (answer(module, x) for x in ("get_classifier", "get_output_embeddings"))
    found = (x for told in answers for x in (told if isinstance(told, list | tuple) else [told]))
    return [x for x in found if isinstance(x, nn.Module)]


def answer(module: nn.Module, method: str) -> Any:
    """Calls a method by which models describe themselves, if the module has one that works."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return getattr(type(module), method)(module)


def _is_embedding(module: nn.Module) -> bool:
    """Tells a table, or a block that embeds an input, unless a whole backbone does that work."""
    if any(name.endswith("Embeddings") for name in class_names(module)):
        return not any(map(is_pretrained, module.modules()))
    return isinstance(getattr(module, "base_layer", module), nn.Embedding)


def _heads(model: Any) -> Iterator[nn.Module]:
    """Yields the layers that produce a task model's logits, over the vocabulary or the labels."""
    if isinstance(head := answer(model, "get_output_embeddings"), nn.Module):
        yield head
    backbone = set(model.base_model.modules())
    labels = getattr(model.config, "num_labels", None)
    for module in model.modules():
        if labels and module not in backbone and out_features(module) == labels:
            yield module
