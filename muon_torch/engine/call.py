"""What an optimizer holds when it is asked to step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from muon_core.options import Iteration, Options
from muon_core.qk_clip import QKClip
from muon_core.routing import Route
from muon_torch.placement.sources import Sources


class Call(NamedTuple):
    """One call of `step`.

    Attributes:
        groups: The parameter groups. ZeRO shows only one flat tensor in each call.
        held: Their tensors.
        routes: The routes of the parameters of every group.
        sources: What those were made from.
        state: The optimizer's state.
        options: Returns each group's options and each one's rate, or raises if any is wrong.
        iteration: Returns the Newton-Schulz program for some options, given whether Triton works.
        kernel: The keyword `ns_kernel`.
        optimizer: The class `Muon`, with which Triton's first-use check makes its own steps.
        capturable: Whether the user means to capture the step in a CUDA graph.
        clip: The attention layers to clip.
        strict: Whether each of those must exist.
        bucket_bytes: The cap of an exchange.
        packs: Whether even a state that is not flat is saved in `state.adam_form`.
        inputs: The keywords of `step` that are for variants.
    """

    groups: list[dict[str, Any]]
    held: list[torch.Tensor]
    routes: list[list[Route]]
    sources: Sources
    state: dict[torch.Tensor, Any]
    options: Callable[[], tuple[list[Options], list[Any]]]
    iteration: Callable[[Options, bool], Iteration]
    kernel: str | None
    optimizer: Any
    capturable: bool
    clip: QKClip | None
    strict: bool
    bucket_bytes: int
    packs: bool
    inputs: Mapping[str, Any]
