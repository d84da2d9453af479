"""The common ways to train Llama-3-8B, whose GPU steps both twins count."""

from typing import Any, NamedTuple

from benchmarks.shapes import Shapes, llama3_8b, llama3_8b_rest


class Recipe(NamedTuple):
    """Some parameters, their type, and the options that differ from the defaults."""

    shapes: Shapes
    dtype: str
    options: dict[str, Any]


RECIPES = {
    "Muon, float32": Recipe(llama3_8b(), "float32", {}),
    "Muon, bfloat16": Recipe(llama3_8b(), "bfloat16", {}),
    "Muon, bfloat16, int8 momentum": Recipe(llama3_8b(), "bfloat16", {"momentum_dtype": "int8"}),
    "AdamW, bfloat16": Recipe(llama3_8b_rest(), "bfloat16", {"rules": {"*": "adamw"}}),
}
