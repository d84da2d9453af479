"""What a CUDA graph needs of a step: all that a replay should see anew must be on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from muon_core.options import NUMBERS

NOT_WARM = (
    "A CUDA graph cannot capture Muon's first step, or the first after its parameters or options "
    "have changed. Take one ordinary step before the capture."
)
NO_GRADIENT = (
    "{!r} has no gradient, so no replay of this CUDA graph would train it. Give it a gradient of "
    "zeros, or set requires_grad=False."
)
FROZEN_RATE = (
    "A CUDA graph is capturing a learning rate that is on the host, so every replay will use this "
    "one. Pass capturable=True to let a scheduler move it."
)
_SCHEDULED_RATE = (
    "A CUDA graph would keep this learning rate in every replay, whatever its scheduler does. Pass "
    "capturable=True to Muon."
)
_REPLACED_RATE = (
    "A group's lr was replaced by a number, which every replay of this CUDA graph would keep. "
    'Write group["lr"].fill_(rate) instead, or take one ordinary step before the capture.'
)
_SHARED_RATE = (
    "A CUDA graph reads the rates of several groups from one tensor, so a new lr cannot be given "
    "to one of them. Write to that tensor, or give each group its own and capture again."
)


class DeviceRates:
    """One tensor for each group's rate, so that its address never changes under a graph."""

    def __init__(self) -> None:
        self._own: dict[Any, torch.Tensor] = {}
        self._captured: dict[torch.Tensor, set[int]] = {}

    def place(self, groups: Sequence[dict[str, Any]], loaded: bool = False) -> None:
        """Makes each group's rate a tensor on its device, which schedulers then write in place.

        A tensor is copied only if it was `loaded`. A copy of the user's would miss their writes.
        """
        for index, group in enumerate(groups):
            rate, params = group["lr"], group["params"]
            if not params or _is_on(rate, device := params[0].device):
                continue
            if isinstance(rate, torch.Tensor) and not loaded:
                raise ValueError(
                    f"capturable=True needs lr on {device}, but it is a tensor on {rate.device}. "
                    "Move it there, or pass a number."
                )
            key = index, device, *group["param_names"][:1]  # ZeRO shows each group as the first.
            if key not in self._own:
                self._own[key] = torch.empty((), dtype=torch.float32, device=device)
            group["lr"] = self._own[key].fill_(float(rate))

    def capture(self, groups: Sequence[dict[str, Any]], capturable: bool) -> bool:
        """Keeps the rates that a graph is capturing, and says whether it freezes any."""
        held = [(i, g["lr"], g["params"][0].device) for i, g in enumerate(groups) if g["params"]]
        is_frozen = not all(_is_on(rate, device) for _, rate, device in held)
        if is_frozen and (capturable or any("initial_lr" in group for group in groups)):
            raise ValueError(_REPLACED_RATE if capturable else _SCHEDULED_RATE)
        for index, rate, device in held:
            if _is_on(rate, device):
                self._captured.setdefault(rate, set()).add(index)
        return is_frozen

    def assigned(self, groups: Sequence[dict[str, Any]], group: dict[str, Any], rate: Any) -> Any:
        """Shows the graphs a rate that is assigned to a group, and returns what that is to hold."""
        for captured, readers in self._captured.items():
            if captured is not rate and any(groups[i] is group for i in readers):
                if len(readers) > 1:
                    raise ValueError(_SHARED_RATE)
                captured.detach().fill_(rate.reshape(()) if torch.is_tensor(rate) else rate)
                rate = captured if group["lr"] is captured and not torch.is_tensor(rate) else rate
        return rate


def check(options: Mapping[str, Any]) -> None:
    """Raises for an option with which replays would silently differ from ordinary steps."""
    for keyword, what in ("skip_nonfinite", "gradients"), ("offload_state", "state"):
        if options.get(keyword):
            raise ValueError(
                f"{keyword}=True has the host wait for the {what}, which a CUDA graph cannot "
                "capture. Turn it off, or do not capture the step."
            )
    for keyword in (name for name in NUMBERS if callable(options.get(name))):
        raise ValueError(
            f"{keyword} is a function of the step, and a CUDA graph would keep one of its values "
            "in every replay. Give it a number, or do not capture the step."
        )


def _is_on(rate: Any, device: torch.device) -> bool:
    return isinstance(rate, torch.Tensor) and rate.device == device
