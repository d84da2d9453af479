"""The whole step in the kernels of `muon_kernels`. A launch covers all slabs of a batch.

Its tables of offsets are made once for a plan. A step only brings the tensors' addresses.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_core import tuning
from muon_core.arithmetic.ops import powers
from muon_core.distributed.wire import encoded_sizes
from muon_core.grouping import positions_by
from muon_kernels import stages
from muon_torch import devices
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.plain import Plain
from muon_torch.backends.triton import adamw, launch, products
from muon_torch.backends.triton.launch import TYPES
from muon_torch.batch import Batch, Pieces, Update
from muon_torch.ops import ShardOps
from muon_torch.plan.member import GRAD, STEP, WEIGHT
from muon_torch.plan.parcels import Parcels
from muon_torch.variants import cautious

# Where a kernel finds a piece: in the step's tensors under this slot, in one tensor, or nowhere.
Operand = str | Pieces | None


class _Launch(NamedTuple):
    """Pieces that are alike in their shape, and in each operand's type and strides."""

    programs: int
    table: torch.Tensor  # For each slab and operand, its tensor's position and its offset.
    tile: dict[str, Any]
    sides: tuple[int, int]
    strides: list[Any]  # Each operand's, and then those of the flat indices.
    types: list[Any]
    is_aligned: bool  # Whether the first three operands begin at multiples of 16 bytes, if ...
    positions: frozenset[int]  # ... these tensors of the step do.


class Triton(Plain):
    """A parameter that its element-wise kernels do not cover still gets its products."""

    adamw = staticmethod(adamw.step)
    iterate = staticmethod(products.iterate)

    def check(self, device: torch.device, ns_dtype: str) -> None:
        """Raises unless the kernels give right results on this device in this type."""
        launch.check_supported(device, getattr(torch, ns_dtype))

    def check_tables(self, device: torch.device) -> None:
        """Raises unless tables of every length arrive whole, since kernels follow them blindly."""
        for size in launch.TABLE_SIZES:
            entries = [2**40 + 2 * i for i in range(size)]
            if launch.table(entries, device)[:size].tolist() != entries:
                raise RuntimeError(f"A table of {size} addresses was written wrongly.")

    def products(self, blocks: Blocks) -> products.KernelProducts:
        """Returns the products that use the symmetric kernel."""
        return products.KernelProducts(blocks)

    def advance(self, batch: Batch, out: Pieces | None) -> None:
        """Moves the momentum, and encodes what to orthogonalize into `out`."""
        if batch.options.momentum_dtype != "int8":
            _advance(batch, out)
            return
        ops, rows = ShardOps(batch), (*batch.plan.shape[:2], 1)
        old = batch.divide(batch.local(batch.state["momentum_scale"]).contiguous())
        peaks = torch.zeros(rows, dtype=torch.int32, device=batch.first.home)
        _advance(batch, None, old, None, None, batch.divide(peaks))
        largest = ops.completed(peaks.to(torch.uint8), batch.view.inputs, dist.ReduceOp.MAX)
        batch.state["momentum_scale"] = scales = powers(largest, torch.float32, ops)
        new = batch.divide(batch.local(scales).contiguous())
        _advance(batch, out, old, new, batch.divide(ops.dither()), None)

    def normalized(
        self, batch: Batch, parcels: Parcels, buffer: torch.Tensor, slabs: Any
    ) -> list[torch.Tensor]:
        """Decodes the matrices of each part, and divides them by their norms.

        `slabs` are the entries in the buffer, if each slab is in one parcel.
        """
        plan, view = batch.plan, batch.view
        if parcels not in plan.cache:
            plan.cache[parcels] = _shards(batch, parcels)
        table, boxes, largest, programs, tiles = plan.cache[parcels]
        eps, done = max(batch.options.eps, torch.finfo(torch.float32).tiny), []
        for part, (count, rows, columns) in zip(view.parts, view.matrices, strict=True):
            inverses = torch.empty(count, dtype=torch.float64, device=buffer.device)
            where = sum(view.split), *part
            sizes: Any = *where, eps, plan.kind.width, tuning.NORM_BLOCK
            launch.launch(stages.inverse_norms, count, table, buffer, inverses, boxes, *sizes)
            x = slabs
            if slabs is None or len(view.split) > 1:
                x = torch.empty(count, rows, columns, dtype=buffer.dtype, device=buffer.device)
            sizes = x.stride()[:2], boxes, *largest, *where
            launch.launch(stages.normalize, programs, table, buffer, inverses, x, *sizes, **tiles)
            done.append(x)
        return done

    def apply(self, batch: Batch, update: Update) -> None:
        """Changes the weights, reading each direction where it lies."""
        gain = update.gain
        by_rows = [x if isinstance(x, torch.Tensor) else None for x in (gain, update.factor)]
        is_known = update.decay_mask in (None, cautious.agrees) and not batch.first.has_layers
        if not is_known or [x for x in by_rows if x is not None and x.shape[-1] > 1]:
            super().apply(batch, update)
            return
        gains, factors = [None if x is None else batch.divide(x.float()) for x in by_rows]
        master = "master" if "master" in batch.first.positions else None
        operands = update.direction, WEIGHT, master, gains, factors
        for x, sources, tiles in _launches(batch, operands, update.at_random):
            launch.launch(
                stages.apply,
                x.programs,
                *(x.table, *sources, *x.sides, *x.strides[:3]),
                *(gains and x.strides[3][0], factors and x.strides[4][0]),
                *(
                    (x.strides[5], launch.random_constants(WEIGHT))
                    if update.at_random
                    else (None, None)
                ),
                1.0 if gains else float(gain),
                *launch.rate(batch),
                float(update.decay),
                *(*x.types[:2], update.decay_mask is not None),
                **tiles,
            )


def _advance(batch: Batch, out: Pieces | None, *for_int8: Pieces | None) -> None:
    options, width = batch.options, batch.plan.kind.width
    for x, sources, tiles in _launches(batch, (GRAD, "momentum", out, *for_int8)):
        sources = sources if for_int8 else [*sources, *[None] * 4]
        where = x.table, *sources, *x.sides, *x.strides[:2], encoded_sizes(*x.sides, width)[0]
        how = 1 - options.momentum, *x.types[:3], options.nesterov
        launch.launch(stages.advance, x.programs, *where, *how, **tiles)


def _launches(
    batch: Batch, operands: Sequence[Operand], counts: bool = False
) -> Iterator[tuple[_Launch, list[Any], dict[str, Any]]]:
    """Yields each launch of a stage, with the tensor that each operand is found from.

    There is one, unless the pieces differ in shape, or the gradients in type or strides.
    """
    cache, addresses = batch.plan.cache, launch.Addresses.of(batch.operands, batch.first.home)
    operands = [batch.visiting.get(x, x) if type(x) is str else x for x in operands]
    sources: Any = [x.tensor if type(x) is Pieces else x and addresses.table for x in operands]
    # A plan keeps every list of windows, so its `id` stands for it.
    key = *[(id(x.windows), x.tensor.dtype) if type(x) is Pieces else x for x in operands], counts
    if key not in cache:
        cache[key] = [*_planned(batch, operands, counts)]
    is_aligned = not [x for x in sources[:3] if x is not None and x.data_ptr() % 16]
    for x in cache[key]:
        aligned = is_aligned and x.is_aligned and not x.positions & addresses.odd
        yield x, sources, x.tile | {"aligned": aligned}


def _planned(batch: Batch, operands: Sequence[Operand], counts: bool) -> Iterator[_Launch]:
    """If it `counts`, each row of the table ends with the step counter and the first flat index."""
    plan, tensors = batch.plan, batch.operands.tensors
    columns: list[list[Any]] = []
    for x in operands:
        if isinstance(x, str):
            columns.append([(at, w, tensors[at].dtype) for at, w in plan.stored(x, tensors)])
        elif x is not None:
            columns.append([(0, window, x.tensor.dtype) for window in x.windows])
        else:
            columns.append([(0, None, None)] * len(plan.pieces))
    if counts:
        steps = (run.member.positions[STEP] for run, _ in plan.pieces)
        columns.append([(at, x, None) for at, x in zip(steps, plan.indices, strict=True)])
    pieces: list[Any] = [*zip(*columns, strict=True)]
    keys = ((x[0][1].shape[1:], *((w and w.strides[1:], t) for _, w, t in x)) for x in pieces)
    for (sides, *layouts), same in positions_by(keys).items():
        slabs = [
            [(at, w.offset + slab * w.strides[0] if w else 0, t) for at, w, t in pieces[i]]
            for i in same
            for slab in range(pieces[i][0][1].shape[0])
        ]
        table = launch.table([n for slab in slabs for x in slab for n in x[:2]], batch.first.home)
        wide = [x for slab in slabs for x in slab[:3] if x[2]]  # The rest have one value a row.
        yield _Launch(
            len(slabs) * _tiles(batch, sides),
            *(table, _tile(batch), sides),
            *([x for x, _ in layouts], [TYPES.get(x) for _, x in layouts]),
            all(offset * dtype.itemsize % 16 == 0 for _, offset, dtype in wide),
            frozenset(at for at, _, _ in wide),
        )


def _shards(batch: Batch, parcels: Parcels) -> tuple[Any, ...]:
    """Returns the owner's table, the boxes of a slab and their largest sides, and the tiles."""
    boxes, width = len(parcels.each) // len(batch.plan.runs), batch.plan.kind.width
    fields = [
        (top, rows, left, columns, encoded_sizes(rows, columns, width)[0])
        for (_, top, left), (_, (_, rows, columns), _), _ in parcels.each[:boxes]
    ]
    entries = [x for row in fields for x in row]
    for first in range(0, len(parcels.windows), boxes):
        windows = parcels.windows[first : first + boxes]
        slabs = range(windows[0].shape[0])
        entries += (x.offset + slab * x.strides[0] for slab in slabs for x in windows)
    _, heights, lefts, widths, _ = zip(*fields, strict=True)
    largest, is_aligned = (max(heights), max(widths)), all(n % 8 == 0 for n in (*lefts, *widths))
    programs = batch.plan.shape[0] * boxes * _tiles(batch, largest)
    table = launch.table(entries, batch.first.home)
    return table, boxes, largest, programs, _tile(batch) | {"aligned": is_aligned}


def _tile(batch: Batch) -> dict[str, Any]:
    _, entries, warps, _ = tuning.stage(devices.architecture(batch.first.home), "muon")
    width = batch.plan.kind.width
    return {"height": entries // width, "width": width, "num_warps": warps}


def _tiles(batch: Batch, sides: tuple[int, int]) -> int:
    tile = _tile(batch)
    return -(-sides[0] // tile["height"]) * -(-sides[1] // tile["width"])
