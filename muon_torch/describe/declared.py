"""What a model says of its own parameters, in the ways of Transformers, timm and PEFT.

Classes are known by name, so that none of those libraries is imported.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from muon_core.matrix import Matrix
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


def heads(module: Any) -> list[nn.Module]:
    """Lists the heads that a module names. A task model's also has an output for each label."""
    answers = (answer(module, x) for x in ("get_classifier", "get_output_embeddings"))
    found = [x for told in answers for x in (told if isinstance(told, list | tuple) else [told])]
    if is_pretrained(module) and (labels := getattr(module.config, "num_labels", None)):
        outside = set(module.modules()) - set(module.base_model.modules())
        found += [x for x in outside if out_features(x) == labels]
    found += _over_the_vocabulary(module) if is_pretrained(module) else ()
    return [x for x in found if isinstance(x, nn.Module)]


def _over_the_vocabulary(model: Any) -> Iterator[nn.Module]:
    """Yields the dense layers that feed no block, and have about as many outputs as tokens."""
    configs = [x for x in (model.config, *vars(model.config).values()) if hasattr(x, "to_dict")]
    tokens = [x for config in configs if type(x := vars(config).get("vocab_size")) is int]
    dense = [x for x in model.named_modules() if isinstance(x[1], nn.Linear)] if tokens else []
    in_blocks = {module for name, module in dense if re.search(r"\.\d+\.", name)}
    read = {module.in_features for module in in_blocks}
    for _, module in dense:
        is_open = module not in in_blocks and module.out_features not in read
        if is_open and any(abs(module.out_features - count) < count / 500 for count in tokens):
            yield module


def is_pretrained(module: nn.Module) -> bool:
    """Says whether a module is a whole model of Transformers."""
    return "PreTrainedModel" in class_names(module)


def answer(module: nn.Module, method: str) -> Any:
    """Calls a method by which models describe themselves, if the module has one that works."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return getattr(type(module), method)(module)


def is_embedding(module: nn.Module) -> bool:
    """Tells a table, or a block that embeds an input, unless a whole backbone does that work."""
    if any(name.endswith("Embeddings") for name in class_names(module)):
        return not any(map(is_pretrained, module.modules()))
    return isinstance(getattr(module, "base_layer", module), nn.Embedding)
