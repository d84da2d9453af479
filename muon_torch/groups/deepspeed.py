"""The DeepSpeed engine that wraps the optimizer, and what in its configuration cannot work."""

from collections.abc import Sequence
from typing import Any

from muon_core.options import Options
from muon_torch import private
from muon_torch.placement import zero

# The schedulers that set rates and do not scale them, each with the key of its highest rate.
_PEAKS = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "LRRangeTest": "lr_range_test_min_lr",
    "OneCycleLR": "max_lr",
    "CyclicLR": "max_lr",
}

REPLACED = (
    "DeepSpeed has put new parameters in place of some that Muon was built on, as its AutoEP does, "
    "and its AutoTP for a model from zero.Init. Build the model outside zero.Init, or use FSDP2."
)


def one_rate_key(section: Any) -> str | None:
    """Returns the key by which a `scheduler` section gives all groups one rate, if it does."""
    if not section or (key := _PEAKS.get(section.get("type"))) is None:
        return None
    peak = (section.get("params") or {}).get(key)
    keeps_rates = peak is None and section["type"] == "WarmupLR"
    return None if keeps_rates or isinstance(peak, list | tuple) else key


def check(engine: Any, options: Sequence[Options], rates: list[float], shares_rate: bool) -> None:
    """Raises if the engine would not give the update that these options and first rates ask for."""
    with private.reading(*zero.VERSION):
        section = {"type": engine.scheduler_name(), "params": engine.scheduler_params()}
        key = None if engine.client_lr_scheduler else one_rate_key(section)
        stage, offload = engine.zero_optimization_stage(), engine.zero_offload_optimizer()
        is_elastic = engine.zero_elastic_checkpoint()
    if key and len(set(rates)) > 1:
        raise ValueError(
            f"Muon's groups have the rates {rates}, and the {section['type']} in DeepSpeed's "
            f'"scheduler" section gives all of them one. Set "{key}": {rates} there, or remove the '
            "section and use a scheduler that scales each rate, such as LambdaLR."
        )
    if stage == 3 and offload and offload.device == "nvme":
        raise ValueError(
            "With offload_optimizer on NVMe, DeepSpeed moves the state to files by the layout of "
            "Adam's, which Muon's does not have. Set its device to 'cpu'."
        )
    if stage and any(x.skip_nonfinite for x in options):
        raise ValueError(
            "skip_nonfinite must see all gradients first, and ZeRO steps one group at a time. "
            "Leave it to DeepSpeed, which under bf16 needs check_grad_overflow."
        )
    if stage and shares_rate:
        raise ValueError(
            "A tensor as lr is copied to two groups at once, and ZeRO steps one group at a time. "
            "Give a number."
        )
    by_neuron = [v.keyword for x in options for v in x.variants() if v.neuron_slots]
    if stage and is_elastic and by_neuron:
        raise ValueError(
            f"{by_neuron[0]} keeps a number for each neuron, and with elastic_checkpoint DeepSpeed "
            "saves the state without asking Muon. Turn it off: universal checkpoints replace it."
        )
