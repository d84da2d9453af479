"""The whole step in the kernels of `muon_kernels`. A launch covers all slabs of a batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from muon_core.arithmetic import rounding
from muon_core.backends import PLAIN, TRITON, Backend
from muon_core.errors import state_misfit
from muon_core.grouping import positions_by
from muon_core.newton_schulz.iteration import newton_schulz
from muon_core.newton_schulz.plan import ns_plan
from muon_core.routing import Route
from muon_kernels import stages
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.coverage import is_fused
from muon_torch.backends.plain import Iterate, Plain, Received, Tensors
from muon_torch.backends.triton import launch
from muon_torch.backends.triton.launch import TYPES
from muon_torch.backends.triton.products import KernelProducts, NormalizedProducts
from muon_torch.devices import full_precision, platform
from muon_torch.params.batch import Batch, Dice, Update, slab_box
from muon_torch.params.layout import Box, extent
from muon_torch.params.shard import ParamShard, Settings
from muon_torch.variants import cautious

_TILE = 4096  # The entries of one program.
_WARPS = 8


class Triton(Plain):
    """A parameter that its element-wise kernels do not cover still gets its products."""

    def check(self, device: torch.device, ns_dtype: str) -> None:
        """Raises unless the kernels give right results on this device in this type."""
        launch.check_supported(device, getattr(torch, ns_dtype))

    def check_tables(self, device: torch.device) -> None:
        """Raises unless tables of every length arrive whole, since kernels follow them blindly."""
        for size in launch.TABLE_SIZES:
            entries = [2**40 + 2 * i for i in range(size)]
            if launch.table(entries, device)[:size].tolist() != entries:
                raise RuntimeError(f"A table of {size} addresses was written wrongly.")

    def check_state(self, shard: ParamShard) -> None:
        """Raises if the state was moved or replaced. The kernels would trust its address."""
        device = torch.device("cpu") if shard.settings.options.offload_state else shard.param.device
        place = device, shard.param.shape
        for slot, dtypes in (("momentum", TYPES), ("master", (torch.float32,))):
            x = shard.state.get(slot)
            if x is not None and ((x.device, x.shape) != place or x.dtype not in dtypes):
                found = f"{tuple(x.shape)} {x.dtype} on {x.device}"
                raise state_misfit([f"the {slot} of {shard.route.param.name!r} is now {found}"])

    def products(self, blocks: Blocks) -> KernelProducts:
        """Returns the products that use the symmetric kernel."""
        return KernelProducts(blocks)

    def for_param(self, weights: torch.Tensor, route: Route, settings: Settings) -> Backend:
        """Returns the plain one for a parameter that its element-wise kernels do not cover."""
        return TRITON if is_fused(weights, route, settings) else PLAIN

    def local_buffer(self, batch: Batch, last: torch.Tensor | None) -> tuple[torch.Tensor, Tensors]:
        """Returns a buffer for the encoded slabs, and the `places` in it."""
        first = batch.first
        dtype = getattr(torch, _ns_dtype(first))
        shape = self.sent_shape(first, slab_box(first, batch.slabs), dtype)
        if last is None or (last.shape, last.dtype) != (shape, dtype):
            last = first.param.new_empty(shape, dtype=dtype)
        return last, last.split([r.slabs for r in batch.ranges])

    def sent_shape(self, shard: ParamShard, box: Box, dtype: torch.dtype) -> tuple[int, ...]:
        """Returns the slabs, and the length of each one's encoded shard."""
        slabs, rows, columns = extent(box)
        return slabs, stages.encoded_sizes(rows, columns, _width(shard))[1]

    def send(
        self, batch: Batch, places: Tensors, advance: Callable[[Batch, Tensors], None]
    ) -> None:
        """Has `advance` write straight into the send buffer."""
        advance(batch, places)

    def receive(self, batch: Batch, received: Received) -> Any:
        """Leaves the shards in the receive buffer, which `orthogonalize` reads."""
        return received

    def advance(self, batch: Batch, places: Tensors | None) -> None:
        """Moves the momentum, and encodes what to orthogonalize into `places`."""
        momenta = [piece.state["momentum"] for piece in batch.pieces]
        grads = [_readable(p.grad, m) for p, m in zip(batch.pieces, momenta, strict=True)]
        rows, columns = momenta[0].shape[-2:]
        width = _width(batch.first)
        for (grad, momentum, sent), _, table, tiles in _launches(batch, (grads, momenta, places)):
            launch.launch(
                stages.advance,
                tiles.pop("programs"),
                *(table, rows, columns, _strides(grad), _strides(momentum)),
                stages.encoded_sizes(rows, columns, width)[0],
                1 - batch.options.momentum,
                *(TYPES[grad.dtype], TYPES[momentum.dtype], TYPES[sent.dtype] if places else None),
                batch.options.nesterov,
                **tiles,
            )

    def orthogonalize(self, batch: Batch, slabs: Any, iterate: Iterate) -> torch.Tensor:
        """Returns the stacked direction, in the type of the iteration."""
        first, done = batch.first, []
        iteration, device = first.settings.iteration, first.param.device
        with full_precision(device):
            for x in _normalized(batch, slabs):
                tall = x.shape[1] > x.shape[2]
                plan = ns_plan(*x.shape[1:], iteration, platform(device), first.route.param.dtype)
                ops = NormalizedProducts(Blocks())
                x = newton_schulz(x.mT if tall else x, None, iteration, plan, ops)
                done.append(x.mT if tall else x)
        return first.route.matrix_view.join(done, torch.cat)

    def apply(self, batch: Batch, update: Update) -> None:
        """Changes the weights, reading each direction where it lies."""
        gain, factor, rate = update.gain, update.factor, batch.first.rate
        by_rows = [x for x in (gain, factor) if isinstance(x, torch.Tensor)]
        # A parameter that only QK-Clip changes arrives in its own shape, which may be any.
        has_slabs = not batch.as_stored or batch.first.route.matrix_view.order == (0, 1)
        is_known = has_slabs and update.decay_mask in (None, cautious.agrees)
        if not is_known or any(x.shape[-1] > 1 for x in by_rows):
            super().apply(batch, update)
            return
        weights = [piece.param for piece in batch.pieces]
        masters = [piece.state.get("master") for piece in batch.pieces]
        rows, columns = weights[0].shape[-2:]
        gains, factors = (
            batch.divide(x.float().expand(-1, rows, 1)) if isinstance(x, torch.Tensor) else None
            for x in (gain, factor)
        )
        on_device = isinstance(rate, torch.Tensor) and rate.device == weights[0].device
        operands = update.directions, weights, masters, gains, *filter(None, [factors])
        for (x, w, master, g, *f), dice, table, tiles in _launches(batch, operands, update.dice):
            launch.launch(
                stages.apply,
                tiles.pop("programs"),
                *(table, rows, columns, _strides(x), _strides(w)),
                None if master is None else _strides(master),
                g.stride(-2) if gains else None,
                f[0].stride(-2) if factors else None,
                *(dice, dice and (rounding.GOLDEN, *rounding.MULTIPLIERS)),
                1.0 if gains else float(gain),
                *((rate, 0.0) if on_device else (None, float(rate))),
                float(update.decay),
                *(TYPES[x.dtype], TYPES[w.dtype], update.decay_mask is not None),
                **tiles,
            )


def _launches(
    batch: Batch,
    operands: Sequence[Sequence[torch.Tensor | None] | None],
    dice: Sequence[Dice] | None = None,
) -> Iterator[tuple[list[Any], tuple[int, ...] | None, torch.Tensor, dict[str, Any]]]:
    """Yields what alike pieces share: sample operands, strides of the dice, a table and the tiles.

    There is one layout, unless the gradients or weights differ in type or strides.
    """
    pieces = [[x[i] if x else None for x in operands] for i in range(len(batch.pieces))]
    rows, columns = batch.pieces[0].param.shape[-2:]
    width = _width(batch.first)
    height = _TILE // width
    layouts = (tuple(x is None or (x.dtype, _strides(x)) for x in piece) for piece in pieces)
    keys = zip(
        layouts, [x.strides[-2:] for x in dice] if dice else [None] * len(pieces), strict=True
    )
    for (_, strides), same in positions_by(keys).items() if rows * columns else ():
        slabs: list[tuple[int, ...]] = []
        for i in same:
            count = batch.ranges[i].slabs
            found = [[0] * count if x is None else launch.addresses(x, count) for x in pieces[i]]
            slabs += zip(*found, *(_fields(dice[i], count) if dice else ()), strict=True)
        table = launch.table([a for slab in slabs for a in slab], batch.first.param.device)
        tiles = {
            "programs": len(slabs) * triton.cdiv(rows, height) * triton.cdiv(columns, width),
            # Further operands have at most one value for each row, and need no alignment.
            "aligned": all(address % 16 == 0 for slab in slabs for address in slab[:3]),
            "height": height,
            "width": width,
            "num_warps": _WARPS,
        }
        yield pieces[same[0]], strides, table, tiles


def _fields(dice: Dice, slabs: int) -> list[list[int]]:
    """Returns three columns of `apply`'s table."""
    starts = [dice.start + slab * dice.strides[0] for slab in range(slabs)]
    return [[dice.step.data_ptr()] * slabs, [dice.seed % 2**32] * slabs, starts]


def _normalized(batch: Batch, slabs: torch.Tensor | Received) -> Iterator[torch.Tensor]:
    """Yields the normalized matrices of each part, from a local buffer or from received shards."""
    view, width = batch.first.route.matrix_view, _width(batch.first)
    is_local = isinstance(slabs, torch.Tensor)
    whole = slice(0, view.fan_out), slice(0, view.fan_in)
    received: Any = [(whole, [slabs])] if is_local else slabs
    received = [(box, pieces) for box, pieces in received if math.prod(extent(box))]
    like = received[0][1][0]

    fields, by_shard = [], []
    for box, pieces in received:
        (rows, columns), (top, left) = extent(box), (side.start for side in box)
        fields.append((top, rows, left, columns, stages.encoded_sizes(rows, columns, width)[0]))
        by_shard.append([a for piece in pieces for a in launch.addresses(piece, len(piece))])
    entries = [x for row in (*fields, *zip(*by_shard, strict=True)) for x in row]
    table = launch.table(entries, like.device)
    _, heights, lefts, widths, _ = zip(*fields, strict=True)
    tiles = triton.cdiv(max(heights), _TILE // width) * triton.cdiv(max(widths), width)

    for part, (_, rows, columns) in zip(view.parts, view.matrices, strict=True):
        count, where = batch.slabs * part.repeats, (sum(view.split), *part)
        inverses = like.new_empty(count, dtype=torch.float64)
        eps = max(batch.options.eps, torch.finfo(torch.float32).tiny)
        launch.launch(
            stages.inverse_norms, count, table, inverses, len(fields), *where, eps, width, 1024
        )
        if is_local and len(view.split) == 1:
            x = like[:, : rows * columns].unflatten(1, (rows, columns))
        else:
            x = like.new_empty(count, rows, columns)
        launch.launch(
            stages.normalize,
            batch.slabs * len(fields) * tiles,
            *(table, inverses, x, x.stride()[:2], len(fields), max(heights), max(widths), *where),
            aligned=all(n % 8 == 0 for n in (*lefts, *widths)),
            height=_TILE // width,
            width=width,
            num_warps=_WARPS,
        )
        yield x


def _width(shard: ParamShard) -> int:
    """Returns the width of a parameter's tiles, which is the same on every rank."""
    view, layout = shard.route.matrix_view, shard.layout
    if view.inputs < view.outputs:  # Stored as (in, out). A square tile reads well either way.
        return 64
    widest = layout.box((0,) * layout.grid.ranks.ndim if layout.grid else None)[view.inputs[0]]
    return min(1024, max(16, triton.next_power_of_2(widest.stop)))


def _ns_dtype(shard: ParamShard) -> str:
    return shard.settings.iteration.dtype_on(platform(shard.param.device), shard.route.param.dtype)


def _strides(x: torch.Tensor) -> tuple[int, ...]:
    return x.stride()[-2:]


def _readable(grad: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Copies a gradient that the kernel cannot read, such as one of a tensor subclass."""
    if type(grad) is torch.Tensor and grad.dtype in TYPES:
        return grad
    return torch.empty_like(like, dtype=torch.float32).copy_(grad)
