"""What the step needs to know and do about the kind of device that it runs on."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from muon_core import tuning


def platform(device: torch.device) -> str:
    """Returns the cost model's name for the kind of device."""
    if torch.version.hip and architecture(device) == "gfx90a":
        return "mi200"
    return {"cpu": "torch cpu", "xla": "tpu"}.get(device.type, "gpu")


@functools.cache
def architecture(device: torch.device) -> str:
    """Returns the name of a card in `muon_core.tuning`."""
    if device.type != "cuda":
        return tuning.ANY
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


def interprets_triton() -> bool:
    """Says whether Triton would run its kernels on the host."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the current one, which is where Triton and object collectives do their work."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Says whether a CUDA graph is being captured. Call it with the device current."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keeps autocast, TF32 and half-precision accumulation, set for the model, out of the step."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:

        def override(owner: Any, name: str, value: Any, original: Any) -> None:
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, value)

        # Each level of `fp32_precision` inherits from the one before, unless it is set.
        levels = {
            "cpu": (backends, backends.mkldnn, backends.mkldnn.matmul),
            "cuda": (backends, backends.cudnn, backends.cuda.matmul),
        }.get(device.type)
        if levels and levels[-1].fp32_precision not in ("ieee", "none"):
            override(levels[-1], "fp32_precision", "ieee", _own_precision(levels))
        if device.type == "cuda":
            matmul = backends.cuda.matmul
            override(matmul, "allow_fp16_accumulation", False, matmul.allow_fp16_accumulation)
            for dtype in ("fp16", "bf16"):
                name = f"allow_{dtype}_reduced_precision_reduction"
                split_k = getattr(matmul, f"{name}_split_k")
                override(matmul, name, (False, split_k), (getattr(matmul, name), split_k))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _own_precision(levels: Sequence[Any]) -> str:
    """Returns what the last level was set to. Reading it gives what it inherits as well."""
    with contextlib.ExitStack() as stack:
        for level in levels[:-1]:
            stack.callback(setattr, level, "fp32_precision", level.fp32_precision)
            level.fp32_precision = "none"
        return levels[-1].fp32_precision
