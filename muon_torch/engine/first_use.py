"""The check behind `ns_kernel="auto"`: Triton against the plain back end, on small stand-ins.

Triton compiles a kernel anew for each tiling, type, alignment and variant. So each kind of matrix
in a run gets a stand-in that is alike in all of those, and no kind is checked twice in a process.
The tiling depends on how many matrices share a launch, so the check tries all that could be chosen.
"""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from muon_core import tuning
from muon_core.backends import CHECK_LIMITS, CHECK_STEPS, stand_in_shape
from muon_core.matrix import Matrix
from muon_core.options import DEFAULTS, HALF_DTYPES, Options
from muon_core.qk_clip import Attention
from muon_torch import backends, devices
from muon_torch.backends.newton_schulz import orthogonalize_batches
from muon_torch.backends.products import concatenate
from muon_torch.variants.qk_clip import LocalClip

# Small enough to be rounded away in half precision, and its product with such a weight is exact.
_TINY_DECAY = 2.0**-12


class Stages(NamedTuple):
    """What the element-wise kernels of a parameter are compiled for."""

    dtype: torch.dtype
    grad_dtype: torch.dtype
    rate_dtype: torch.dtype | None  # If the learning rate is a tensor on their device.
    keywords: tuple[tuple[str, Any], ...]  # The options that may change which kernels run.
    inputs_first: bool = False  # Whether the weights have the shape (in, out).
    split: int = 1  # Into how many matrices the stand-in is split, or 0 under AdamW.
    has_row_scales: bool = False  # Whether those differ in scale.
    is_clipped: bool = False  # Whether the optimizer has a `qk_clip`.


class Use(NamedTuple):
    """One kind of matrix that Triton would be given."""

    device: torch.device
    ns_dtype: str
    ns_method: str
    shape: tuple[int, int]  # Its `stand_in_shape`, as (fan_out, fan_in).
    by_columns: bool  # Whether it lies transposed in memory.
    stages: Stages | None = None  # None checks only the products, ...
    tiling: tuning.Tiles | None = None  # ... in this form.


class _Result(NamedTuple):
    values: torch.Tensor
    spared: int = 0  # How many entries may rightly differ by much.


_faults: dict[Use, str | None] = {}


def is_candidate(device: torch.device, ns_dtype: str) -> bool:
    """Says whether Triton is installed, compiles for the card, and would be of use in this type."""
    if device.type != "cuda" or ns_dtype not in HALF_DTYPES:
        return False
    if devices.interprets_triton():
        return False  # The interpreter would follow the card's addresses on the host.
    is_recent = bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and importlib.util.find_spec("triton") is not None


def products(
    device: torch.device, ns_dtype: str, method: str, shape: tuple[int, int], by_columns: bool
) -> list[Use]:
    """Returns a use for each form of the symmetric kernel that such matrices could get."""
    use = Use(device, ns_dtype, method, stand_in_shape(*shape), by_columns)
    return [use._replace(tiling=x) for x in tuning.forms(devices.architecture(device), *shape)]


def check(build: Callable[..., Any] | None, uses: Collection[Use]) -> tuple[bool, str | None]:
    """Returns whether to take Triton for these uses, and the first fault found.

    `build` is the class `Muon`, which only uses with `stages` need.
    """
    for use in uses:
        if use not in _faults:
            with devices.made_current(use.device):
                if devices.is_capturing(use.device):  # The host cannot read a result now.
                    return False, None
                _faults[use] = _fault(build, use)
        if _faults[use]:
            return False, _faults[use]
    return True, None


def _fault(build: Any, use: Use) -> str | None:
    """Returns what is wrong with the Triton back end in this use, if anything."""
    run = functools.partial(_moves, build, use.stages) if use.stages else _directions
    where = f"on {use.device} for a {use.shape[0]} x {use.shape[1]} matrix"
    try:
        backends.with_kernels().check(use.device, use.ns_dtype)
        if use.stages:
            backends.with_kernels().check_tables(use.device)
        with torch.no_grad():
            pairs = [*zip(run(use, "triton"), run(use, "plain"), strict=True)]
        for ours, plain in pairs:
            gaps, size = (ours.values - plain.values).abs().flatten(), plain.values.norm()
            error = gaps.sort().values[: max(0, len(gaps) - plain.spared)].norm()
            error = error if gaps.isfinite().all() else torch.inf
            if not error <= CHECK_LIMITS[use.ns_dtype] * size:
                return f"Triton's update {where} differs from the plain one by {error / size:.0e}"
    except Exception as raised:  # Compilers and drivers raise all kinds.
        return f"Triton failed {where} ({raised!r})"
    return None


def _draws(use: Use, rows: int) -> Iterator[torch.Tensor]:
    """Yields the same float32 matrices in each call, and leaves the global generators alone."""
    random, shape = torch.Generator("cpu").manual_seed(0), (rows, use.shape[1])
    while True:
        x = torch.randn(shape, generator=random, dtype=torch.float32, device="cpu") / 4
        x.diagonal().add_(1)  # A tiny matrix could be nearly singular, which magnifies rounding.
        yield (x.mT.contiguous().mT if use.by_columns else x).to(use.device)


def _directions(use: Use, kernel: str) -> list[_Result]:
    """Returns two orthogonalized batches."""
    options = Options(ns_dtype=use.ns_dtype, ns_method=use.ns_method, ns_steps=CHECK_STEPS)
    draws = _draws(use, use.shape[0])
    batches = [concatenate([next(draws)[None] for _ in range(count)]) for count in (1, 2)]
    iteration = dataclasses.replace(options.iteration(kernel), tried=use.tiling)
    return [*map(_Result, orthogonalize_batches(batches, DEFAULTS.eps, iteration))]


def _moves(build: Any, stages: Stages, use: Use, kernel: str) -> list[_Result]:
    """Returns how far each of three steps moves the weights and their master copies.

    The first has no gradient and a tiny decay, so that all it shows is the rounding.
    """
    parts = (use.shape[0], use.shape[0] + 1) if stages.has_row_scales else use.shape[:1]
    split = parts if stages.has_row_scales else parts * stages.split
    draws = (x.mT if stages.inputs_first else x for x in _draws(use, sum(split or parts)))
    names = ("q.weight", "k.weight", "v.weight")[: 2 + stages.is_clipped]
    params = {name: next(draws).to(stages.dtype).requires_grad_() for name in names}
    rate = torch.ones((), dtype=stages.rate_dtype, device=use.device) if stages.rate_dtype else 1.0
    axes = (0, 1) if stages.inputs_first else (1, 0)
    clip = LocalClip({"": Attention(heads=1, query="q", key="k")}, threshold=1.0)
    optimizer = build(
        params,
        rate,
        **dict(stages.keywords) | {"ns_dtype": use.ns_dtype, "ns_method": use.ns_method},
        momentum=0.75,
        scaling=lambda fan_in, fan_out: 0.2 * (fan_in + fan_out) ** 0.5,
        ns_steps=CHECK_STEPS,
        ns_kernel=kernel,
        rules={"*": Matrix(*axes, split) if split else "adamw"},
        qk_clip=clip if stages.is_clipped else None,
    )

    def weights() -> list[torch.Tensor]:
        pairs = ((x, optimizer.state.get(x, {}).get("master", x)) for x in params.values())
        return [x.to(torch.float32, copy=True) for pair in pairs for x in pair]

    moves = []
    for size, decay in ((0.0, _TINY_DECAY), (1.0, 0.25), (1.0, 0.25)):
        for param in params.values():
            param.grad_dtype = None
            param.grad = (size * next(draws)).to(stages.grad_dtype)
        optimizer.param_groups[0]["weight_decay"], before = decay, weights()
        # `step` would call the hooks that the user has set for all optimizers.
        optimizer._run({"max_logits": {"": [4.0]} if stages.is_clipped else None})
        # A direction near zero may fall on either side of cautious decay's mask.
        may_flip = size > 0 and dict(stages.keywords)["cautious_weight_decay"]
        for new, old in zip(weights(), before, strict=True):
            moves.append(_Result(new - old, may_flip * (2 + new.numel() // 50)))
    return moves
