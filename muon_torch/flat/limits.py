"""What cannot run on flat parameters, each with its cause."""

from collections.abc import Sequence

import torch

from muon_core.variants import VARIANTS
from muon_torch.engine import Request
from muon_torch.flat.sources import held_by
from muon_torch.params.rates import SharedRate
from muon_torch.params.shard import Settings

# The variants that treat each element on its own, and so do not mind where a slice ends.
_ELEMENTWISE = "cautious", "stochastic"
_BY_NEURON = "keeps one number for each neuron, and the engine saves only state shaped like a slice"
_BY_ROW = "works on whole rows, and a slice may end anywhere"
_CAUSES = {"diagnostics": "needs each parameter's own shards"}


def check(
    request: Request, settings: Sequence[Settings], rates: Sequence[SharedRate], is_fsdp1: bool
) -> None:
    """Raises for an option that would not give the update of one device."""

    def refusal(what: str, cause: str, remedy: str = "Leave it out, or use FSDP2") -> ValueError:
        engine = "FSDP1" if is_fsdp1 else "DeepSpeed ZeRO"
        return ValueError(
            f"{what} cannot run on flat parameters of {engine}: it {cause}. {remedy}."
        )

    for variant in VARIANTS:
        is_on = any(variant in s.variants for s in settings)
        is_on = is_on or any(request.inputs[name] is not None for name in variant.inputs)
        if is_on and variant.name not in _ELEMENTWISE:
            cause = _CAUSES.get(variant.name, _BY_NEURON if variant.neuron_slots else _BY_ROW)
            raise refusal(variant.keyword + f"={variant.value!r}" * bool(variant.value), cause)
    if any(s.options.offload_state for s in settings):
        remedy = "Use the engine's own offload"
        raise refusal("offload_state", "moves state that the engine manages", remedy)
    if request.capturable:
        raise refusal("capturable", "must not wait for the host, which reads the ranks' flags here")
    usual = (
        "float64" if any(x.dtype == torch.float64 for x in held_by(request.groups)) else "float32"
    )
    for keyword in ("momentum_dtype", "adam_dtype") if is_fsdp1 else ():
        if any(getattr(s.options, keyword) not in (None, usual) for s in settings):
            raise refusal(keyword, "gives the state two types, and FSDP1 saves only one")
    if not is_fsdp1 and any(s.options.skip_nonfinite for s in settings):
        raise refusal(
            "skip_nonfinite",
            "must see all gradients first, and DeepSpeed steps one group at a time",
            "Leave it to DeepSpeed, which under bf16 needs check_grad_overflow",
        )
    if not is_fsdp1 and rates:
        raise refusal(
            "A tensor as lr",
            "is copied to two groups at once, and DeepSpeed steps one group at a time",
            "Give a number",
        )
