"""Counts what the Triton step costs for Llama-3-8B on an H100. It needs no GPU.

The step runs on tensors without data, which gives its launches, its FLOPs, its memory, and the
bytes of torch's own operations. The bytes of an element-wise kernel are counted load by load in
Triton's interpreter, on a few rows of each of the model's widths.
"""

import collections
import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("TRITON_INTERPRET", "1")

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

import muon_torch
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.shapes import Shapes, llama3_8b
from benchmarks.torch_mesh_meter import Meter
from muon_core import tuning
from muon_kernels import symmetric
from muon_torch import devices
from muon_torch.backends.triton import launch

CARD = "sm_90"
_ROWS = 4


class Counts(NamedTuple):
    """One steady step. `bytes` is for each parameter, outside the matrix products."""

    flops: int
    bytes: float
    launches: int
    host_reads: int
    workspace_bytes: int


class _Traffic(Meter):
    """Also counts torch's kernels and ours, and the bytes of torch's that are no products."""

    launches = bytes = 0

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        """Stands for one of our kernels."""
        self.launches += 1
        if kernel is symmetric.kernel:
            inner = arguments[kernel.arg_names.index("inner")]
            self.flops += 2 * programs * options["height"] * options["width"] * inner

    def __torch_dispatch__(
        self,
        function: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_dispatch__(function, types, args, kwargs)
        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name):
            self.launches += 1
            if name == "baddbmm":  # It copies its addend to the result first.
                self.bytes += 2 * result.nbytes
            elif name != "bmm":
                self.bytes += sum(
                    x.nbytes for x in tree_leaves((args, result)) if torch.is_tensor(x)
                )
        return result


def _optimizer(recipe: Recipe, device: str) -> muon_torch.Muon:
    shapes, dtype, options = recipe.shapes, getattr(torch, recipe.dtype), recipe.options
    params = {name: torch.ones(x, dtype=dtype, device=device) for name, x in shapes.items()}
    for param in params.values():
        param.requires_grad_().grad = torch.ones_like(param)
    return muon_torch.Muon(
        params, weight_decay=0.1, ns_kernel="triton", ns_dtype="float16", **options
    )


def kernel_bytes(recipe: Recipe, columns: int) -> float:
    """Returns what the element-wise kernels load and store for each entry of rows this long."""
    moved = collections.Counter[str]()

    def counting(name: str, mask_at: int) -> Callable[..., Any]:
        def count(builder: Any, pointers: Any, *rest: Any) -> Any:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            moved[name] += size * int(rest[mask_at].data.sum())
            return original(builder, pointers, *rest)

        original = getattr(InterpreterBuilder, name)
        return count

    def without_products(kernel: Any, *arguments: Any, **options: Any) -> None:
        if kernel is not symmetric.kernel:
            real_launch(kernel, *arguments, **options)

    real_launch = launch.launch
    rules = {glob: rule for glob, rule in recipe.options.get("rules", {}).items() if glob == "*"}
    small = Recipe({"w": (_ROWS, columns)}, recipe.dtype, recipe.options | {"rules": rules})
    optimizer = _optimizer(small, "cpu")
    spies = {"create_masked_load": 0, "create_masked_store": 1}
    with mock.patch.object(launch, "launch", without_products):
        optimizer.step()  # The first one writes the tables.
        counters = {name: counting(name, at) for name, at in spies.items()}
        with mock.patch.multiple(InterpreterBuilder, **counters):
            optimizer.step()
    return moved.total() / (_ROWS * columns)


def traffic(recipe: Recipe, card: str = CARD) -> _Traffic:
    """Returns the meter that has watched a second step without data."""
    optimizer = _optimizer(recipe, "meta")
    for meter in _Traffic(), _Traffic():
        with (
            mock.patch.multiple(launch, launch=meter.launch, check_supported=mock.DEFAULT),
            mock.patch.object(devices, "architecture", return_value=card),
            meter,
        ):
            optimizer.step()
    return meter


def count(recipe: Recipe, card: str = CARD) -> Counts:
    """Counts a step."""
    meter, by_width = traffic(recipe, card), collections.Counter[int]()
    for shape in recipe.shapes.values():
        by_width[shape[-1]] += math.prod(shape)
    moved = meter.bytes + sum(kernel_bytes(recipe, n) * size for n, size in by_width.items())
    per_parameter = moved / by_width.total()
    return Counts(meter.flops, per_parameter, meter.launches, meter.host_reads, meter.peak_bytes)


@contextlib.contextmanager
def same_tiles() -> Iterator[str]:
    """Yields a card like the H100 whose tiles go by the side alone, whatever a launch holds."""
    entries = (x._replace(programs=0) for x in tuning.TABLE[CARD] if type(x) is tuning.Product)
    with mock.patch.dict(tuning.TABLE, same=tuple(entries)):
        yield "same"


def peer_flops(shapes: Shapes, card: str) -> int:
    """Runs `gram-newton-schulz` without data, and counts it as if it had this card's tiles."""
    from gram_newton_schulz import gram_newton_schulz as peer

    meter = Meter()

    def on_tiles(a: torch.Tensor, _: torch.Tensor, **__: Any) -> torch.Tensor:
        count, side, inner = a.shape
        tiling = tuning.product(card, count, side, 16, True).tiling
        meter.flops += 2 * count * tiling.programs(side) * tiling.height * tiling.width * inner
        return a.new_empty(count, side, side)

    iteration = peer.GramNewtonSchulz(ns_use_kernels=False, compile_kwargs=None)
    with mock.patch.multiple(peer._TORCH_BACKEND, sym_mm=on_tiles, sym_baddbmm=on_tiles), meter:
        for shape, alike in collections.Counter(shapes.values()).items():
            iteration(torch.empty(alike, *shape, device="meta"))
    return meter.flops


if __name__ == "__main__":
    print("| half and weights | TFLOP | bytes | launches | reads on the host | work space, GB |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, chosen in RECIPES.items():
        x = count(chosen)
        cells = f"{x.flops / 1e12:.1f}", f"{x.bytes:.1f}", f"{x.launches:,}", str(x.host_reads)
        print("|", " | ".join([title, *cells, f"{x.workspace_bytes / 1e9:.2f}"]), "|")
    with same_tiles() as same:
        ours, peer = count(RECIPES["Muon, float32"], same).flops, peer_flops(llama3_8b(), same)
    print(f"\nWith the same tiles: {ours / 1e12:.1f} TFLOP, gram-newton-schulz {peer / 1e12:.1f}")
