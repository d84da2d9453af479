"""DeepSpeed's `scheduler` section, which may overwrite the rates of both halves with one."""

from collections.abc import Sequence
from typing import Any

# The schedulers that set rates and do not scale them, each with the key of its highest rate.
_PEAKS = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "LRRangeTest": "lr_range_test_min_lr",
    "OneCycleLR": "max_lr",
    "CyclicLR": "max_lr",
}


def one_rate_key(section: Any) -> str | None:
    """Returns the key by which a `scheduler` section gives all groups one rate, if it does."""
    if not section or (key := _PEAKS.get(section.get("type"))) is None:
        return None
    peak = (section.get("params") or {}).get(key)
    keeps_rates = peak is None and section["type"] == "WarmupLR"
    return None if keeps_rates or isinstance(peak, list | tuple) else key


def check_scheduler(section: Any, rates: Sequence[float]) -> None:
    """Raises if a `scheduler` section would put one rate in the place of several."""
    if len(set(rates)) > 1 and (key := one_rate_key(section)):
        raise ValueError(
            f"Muon's groups have the rates {list(rates)}, and the {section['type']} in DeepSpeed's "
            f'"scheduler" section gives all of them one. Set "{key}": {list(rates)} there, or '
            "remove the section and use a scheduler that scales each rate, such as LambdaLR."
        )
