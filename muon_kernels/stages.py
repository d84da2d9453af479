"""The element-wise stages of the step. One launch covers many slabs, through a table of addresses.

`advance` leaves each shard of a slab *encoded*, in 2-byte units: first its entries, and then two
float32 numbers for each run of `width` entries in a row. One is the power of two that the run was
divided by, so that float16 holds gradients of any size. The other is the run's sum of squares, so
that the owner needs no pass of its own for the norm. Both parts begin at multiples of 16 bytes.

Every kernel works on tiles of `height` x `width` entries, and computes in float32.
"""

import triton
import triton.language as tl

# A table begins with these numbers for each shard of a slab, where the owner reads it.
SHARD_FIELDS = tl.constexpr(5)  # First row, rows, first column, columns, where the scales begin.


def encoded_sizes(rows: int, columns: int, width: int) -> tuple[int, int]:
    """Returns where the scales of an encoded shard begin and end."""
    start = triton.cdiv(rows * columns, 8) * 8
    return start, start + triton.cdiv(rows * triton.cdiv(columns, width), 2) * 8


def as_argument(value: int) -> int:
    """Returns a table's entry in a form that Triton always gives one type, and never recompiles."""
    return 2**62 + 16 * value


@triton.jit
def fill(table: tl.tensor, arguments: tl.tuple, count: tl.constexpr) -> None:
    """Writes a table from a launch's arguments. A CUDA graph keeps those with it."""
    for i in tl.static_range(count):
        tl.store(table + i, (arguments[i] - 2**62) >> 4)


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Sets out from the nearer end, as torch does, so that a large far one cannot swamp it."""
    return tl.where(
        weight < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start)
    )


@triton.jit
def _pointer(entry: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(dtype))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _tile(
    rows: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tl.tuple:
    """Returns this program's slab or shard, its rows and columns there, and its run in each row."""
    runs = tl.cdiv(columns, width)
    tiles = tl.cdiv(rows, height) * runs
    tile = tl.program_id(0) % tiles
    row = (tile // runs * height + tl.arange(0, height)).to(tl.int64)[:, None]
    column = (tile % runs * width + tl.arange(0, width)).to(tl.int64)[None, :]
    return tl.program_id(0) // tiles, row, column, tile % runs


@triton.jit
def _narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest. The interpreter would truncate to bfloat16, unless told how."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def _hash(x: tl.tensor, constants: tl.tuple) -> tl.tensor:
    """Mixes the low 32 bits of int64 numbers."""
    x &= 0xFFFFFFFF
    x = (x ^ x >> 16) * constants[1] & 0xFFFFFFFF
    x = (x ^ x >> 15) * constants[2] & 0xFFFFFFFF
    return x ^ x >> 16


@triton.jit
def _at_random(
    x: tl.tensor, dice: tl.tensor, offsets: tl.tensor, constants: tl.tuple, dtype: tl.constexpr
) -> tl.tensor:
    """Is `at_random` of `muon_core.arithmetic.rounding`, given its `GOLDEN` and `MULTIPLIERS`."""
    step = tl.load(_pointer(dice, tl.float32, False)).to(tl.int64)
    counters = (
        _hash(step * constants[0] + tl.load(dice + 1), constants) + tl.load(dice + 2) + offsets
    )
    bits, noise = x.to(tl.int32, bitcast=True), _hash(counters, constants)
    if dtype == tl.bfloat16:
        rounded = (bits + (noise >> 16).to(tl.int32)) >> 16 << 16
    else:
        exponent = tl.maximum(bits >> 23 & 255, 127 - 14) - 10
        spacings = tl.abs(x) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        below = tl.floor(spacings)
        is_up = spacings - below >= 1 - (noise >> 8).to(tl.float32) * 2.0**-24
        size = tl.where(is_up, below + 1, below) * (exponent << 23).to(tl.float32, bitcast=True)
        rounded = size.to(tl.int32, bitcast=True) | bits >> 31 << 31
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def _in_part(row: tl.tensor, period: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Returns which matrix of a part holds this row of the slab, and as which of its rows."""
    offset = row % period - start
    return tl.where(offset < 0, -1, offset // size), row // period * size + offset % size


@triton.jit
def advance(
    table: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    grad_strides: tl.tuple,
    momentum_strides: tl.tuple,
    scales_start: tl.tensor,
    weight: tl.tensor,
    grad_type: tl.constexpr,
    momentum_type: tl.constexpr,
    sent_type: tl.constexpr,
    nesterov: tl.constexpr,
    aligned: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Moves the momentum, and encodes what to orthogonalize unless `sent_type` is None.

    The table has each slab's gradient, momentum and place.
    """
    slab, row, column, run = _tile(rows, columns, height, width)
    inside = (row < rows) & (column < columns)
    table += 3 * slab
    grad_at = _pointer(table, grad_type, aligned) + row * grad_strides[0] + column * grad_strides[1]
    momentum_at = _pointer(table + 1, momentum_type, aligned)
    momentum_at += row * momentum_strides[0] + column * momentum_strides[1]

    grad = tl.load(grad_at, inside, 0.0).to(tl.float32)
    old = tl.load(momentum_at, inside, 0.0).to(tl.float32)
    new = _narrow(_lerp(old, grad, weight), momentum_type)
    tl.store(momentum_at, new, inside)

    if sent_type is not None:
        x = new.to(tl.float32)
        if nesterov:
            x = _lerp(x, grad, weight)
        # The largest entry of each run lands between 2^14 and 2^15.
        peak = tl.max(tl.abs(x), 1, keep_dims=True)
        exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
        rounded = _narrow(x * ((254 - exponent) << 23).to(tl.float32, bitcast=True), sent_type)
        sent = _pointer(table + 2, sent_type, aligned)
        tl.store(sent + row * columns + column, rounded, inside)

        x = rounded.to(tl.float32)
        scales = (sent + scales_start).to(tl.pointer_type(tl.float32))
        scales += 2 * (row * tl.cdiv(columns, width) + run)
        tl.store(scales, (exponent << 23).to(tl.float32, bitcast=True), row < rows)
        tl.store(scales + 1, tl.sum(x * x, 1, keep_dims=True), row < rows)


@triton.jit
def inverse_norms(
    table: tl.tensor,
    out: tl.tensor,
    shards: tl.tensor,
    period: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    repeats: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Writes 1 / max(norm, eps), in float64, for each matrix of one part of a split.

    The table has the `SHARD_FIELDS` of each shard, and then each slab's encoded shards.
    """
    slab, matrix = tl.program_id(0) // repeats, tl.program_id(0) % repeats
    total = tl.zeros((block,), tl.float64)
    for shard in range(shards):
        fields = table + SHARD_FIELDS * shard
        runs = tl.cdiv(tl.load(fields + 3), width)
        count = tl.load(fields + 1) * runs
        encoded = tl.load(table + (SHARD_FIELDS + slab) * shards + shard)
        scales = (encoded + 2 * tl.load(fields + 4)).to(tl.pointer_type(tl.float32))
        for first in range(0, count.to(tl.int32), block):
            at = first + tl.arange(0, block)
            holder, _ = _in_part(tl.load(fields) + at // runs, period, start, size)
            ours = (at < count) & (holder == matrix)
            unit = tl.load(scales + 2 * at, ours, 0.0).to(tl.float64)
            total += unit * unit * tl.load(scales + 2 * at + 1, ours, 0.0).to(tl.float64)
    norm = tl.sqrt(tl.sum(total))
    tl.store(out + tl.program_id(0), 1 / tl.where(norm < eps, eps, norm))


@triton.jit
def normalize(
    table: tl.tensor,
    inverses: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    shards: tl.tensor,
    most_rows: tl.tensor,
    most_columns: tl.tensor,
    period: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    repeats: tl.tensor,
    aligned: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Joins encoded shards into the normalized matrices of one part, with `inverse_norms`' table.

    `out` may be the entries of a slab's only shard. `aligned` says that 8 divides every shard's
    first column and its columns.
    """
    index, row, column, run = _tile(most_rows, most_columns, height, width)
    fields = table + SHARD_FIELDS * (index % shards)
    first_column, columns = tl.load(fields + 2), tl.load(fields + 3)
    if aligned:
        first_column, columns = tl.multiple_of(first_column, 8), tl.multiple_of(columns, 8)
    matrix, out_row = _in_part(tl.load(fields) + row, period, start, size)
    rows = tl.where(run * width < columns, tl.load(fields + 1), 0)
    ours = (row < rows) & (matrix >= 0) & (matrix < repeats)
    matrix += index // shards * repeats

    encoded = _pointer(table + SHARD_FIELDS * shards + index, out.dtype.element_ty, True)
    scales = (encoded + tl.load(fields + 4)).to(tl.pointer_type(tl.float32))
    unit = tl.load(scales + 2 * (row * tl.cdiv(columns, width) + run), ours, 0.0)
    factor = (unit.to(tl.float64) * tl.load(inverses + matrix, ours, 0.0)).to(tl.float32)
    inside = ours & (column < columns)
    x = tl.load(encoded + row * columns + column, inside, 0.0).to(tl.float32) * factor
    out += matrix * out_strides[0] + out_row * out_strides[1] + first_column + column
    tl.store(out, _narrow(x, out.dtype.element_ty), inside)


@triton.jit
def apply(
    table: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    direction_strides: tl.tuple,
    weight_strides: tl.tuple,
    master_strides: tl.tuple,
    gain_stride: tl.tensor,
    factor_stride: tl.tensor,
    dice_strides: tl.tuple,
    dice_constants: tl.tuple,
    gain: tl.tensor,
    rate_at: tl.tensor,
    rate: tl.tensor,
    decay: tl.tensor,
    direction_type: tl.constexpr,
    weight_type: tl.constexpr,
    cautious: tl.constexpr,
    aligned: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Does W = factor (W - rate (gain direction + decay W)).

    The table has each slab's direction, weights, master weights and gains for its rows. The last
    two are read only if their strides are not None. If theirs are not None, the factors of its rows
    follow, and then its dice: the step counter, the seed and its first flat index. `rate_at`,
    unless None, replaces `rate`.
    """
    slab, row, column, _ = _tile(rows, columns, height, width)
    inside = (row < rows) & (column < columns)
    table += (4 + (factor_stride is not None) + 3 * (dice_strides is not None)) * slab
    direction_at = _pointer(table, direction_type, aligned)
    direction_at += row * direction_strides[0] + column * direction_strides[1]
    weight_at = _pointer(table + 1, weight_type, aligned)
    weight_at += row * weight_strides[0] + column * weight_strides[1]

    x = gain * tl.load(direction_at, inside, 0.0).to(tl.float32)
    if gain_stride is not None:
        x *= tl.load(_pointer(table + 3, tl.float32, False) + row * gain_stride, row < rows, 0.0)
    w = tl.load(weight_at, inside, 0.0).to(tl.float32)
    if master_strides is not None:  # A master counts unless something else has changed its weight.
        master_at = _pointer(table + 2, tl.float32, aligned)
        master_at += row * master_strides[0] + column * master_strides[1]
        master = tl.load(master_at, inside, 0.0)
        w = tl.where(_narrow(master, weight_type).to(tl.float32) == w, master, w)

    decayed = w
    if cautious:
        decayed = tl.where((x > 0) & (w < 0) | (x < 0) & (w > 0), 0.0, w)
    if rate_at is not None:
        rate = tl.load(rate_at).to(tl.float32)
    w -= rate * (x + decay * decayed)
    table += 4
    if factor_stride is not None:
        w *= tl.load(_pointer(table, tl.float32, False) + row * factor_stride, row < rows, 0.0)
        table += 1
    if dice_strides is not None:
        offsets = row * dice_strides[0] + column * dice_strides[1]
        w = _at_random(w, table, offsets, dice_constants, weight_type)
    if master_strides is not None:
        tl.store(master_at, w, inside)
    tl.store(weight_at, _narrow(w, weight_type), inside)
