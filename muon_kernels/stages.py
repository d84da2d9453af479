"""The element-wise stages of Muon's half. One launch covers many slabs, through a table.

`advance` leaves each shard of a slab *encoded*, in 2-byte units: first its entries, and then two
float32 numbers for each run of `width` entries in a row. One is the power of two that the run was
divided by, so that float16 holds gradients of any size. The other is the run's sum of squares, so
that the owner needs no pass of its own for the norm. Both parts begin at multiples of 16 bytes.

Every kernel works on tiles of `height` x `width` entries, and computes in float32.
"""

import triton
import triton.language as tl

from muon_kernels import arithmetic, tables

# A table begins with these numbers for each shard of a slab, where the owner reads it.
SHARD_FIELDS = tl.constexpr(5)  # First row, rows, first column, columns, where the scales begin.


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
def _in_part(row: tl.tensor, period: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Returns which matrix of a part holds this row of the slab, and as which of its rows."""
    offset = row % period - start
    return tl.where(offset < 0, -1, offset // size), row // period * size + offset % size


@triton.jit
def _by_row(source: tl.tensor, entry: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns a float32 for each row, from an operand that has them side by side."""
    return tl.load(tables.pointer(source, entry, tl.float32, False) + row, row < rows, 1.0)


@triton.jit
def advance(
    table: tl.tensor,
    grads: tl.tensor,
    momenta: tl.tensor,
    buffer: tl.tensor,
    old_scales: tl.tensor,
    new_scales: tl.tensor,
    thresholds: tl.tensor,
    peaks: tl.tensor,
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

    The table has a slab's place in each of three operands, and for int8 momentum in four more. Its
    new scales depend on whole rows. So a first launch changes nothing but `peaks`, which it raises
    to the largest exponent of each row.
    """
    slab, row, column, run = _tile(rows, columns, height, width)
    inside = (row < rows) & (column < columns)
    table += (6 if old_scales is None else 14) * slab
    grad_at = tables.pointer(grads, table, grad_type, aligned)
    grad_at += row * grad_strides[0] + column * grad_strides[1]
    momentum_at = tables.pointer(momenta, table + 2, momentum_type, aligned)
    momentum_at += row * momentum_strides[0] + column * momentum_strides[1]

    grad = tl.load(grad_at, inside, 0.0).to(tl.float32)
    x = tl.load(momentum_at, inside, 0.0).to(tl.float32)
    if old_scales is not None:
        x = arithmetic.from_int8(x, _by_row(old_scales, table + 6, row, rows))
    x = arithmetic.lerp(x, grad, weight)
    if peaks is not None:
        peak_at = tables.pointer(peaks, table + 12, tl.int32, False) + row
        largest = tl.max(arithmetic.exponents(x), 1, keep_dims=True)
        tl.atomic_max(peak_at, largest, row < rows, sem="relaxed")
    elif new_scales is not None:
        threshold = tl.load(tables.pointer(thresholds, table + 10, tl.float32, False))
        codes = arithmetic.to_int8(x, _by_row(new_scales, table + 8, row, rows), threshold)
        tl.store(momentum_at, codes, inside)
    else:
        new = arithmetic.narrow(x, momentum_type)
        tl.store(momentum_at, new, inside)
        x = new.to(tl.float32)

    if sent_type is not None:
        if nesterov:
            x = arithmetic.lerp(x, grad, weight)
        # The largest entry of each run lands between 2^14 and 2^15.
        peak = tl.max(tl.abs(x), 1, keep_dims=True)
        exponent = tl.maximum(arithmetic.exponents(peak) - 14, 1)
        rounded = arithmetic.narrow(x * arithmetic.power(254 - exponent), sent_type)
        sent = tables.pointer(buffer, table + 4, sent_type, aligned)
        tl.store(sent + row * columns + column, rounded, inside)

        x = rounded.to(tl.float32)
        scales = (sent + scales_start).to(tl.pointer_type(tl.float32))
        scales += 2 * (row * tl.cdiv(columns, width) + run)
        tl.store(scales, arithmetic.power(exponent), row < rows)
        tl.store(scales + 1, tl.sum(x * x, 1, keep_dims=True), row < rows)


@triton.jit
def inverse_norms(
    table: tl.tensor,
    buffer: tl.tensor,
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

    The table has the `SHARD_FIELDS` of each shard, and then where each slab's are in the buffer.
    """
    slab, matrix = tl.program_id(0) // repeats, tl.program_id(0) % repeats
    total = tl.zeros((block,), tl.float64)
    for shard in range(shards):
        fields = table + SHARD_FIELDS * shard
        runs = tl.cdiv(tl.load(fields + 3), width)
        count = tl.load(fields + 1) * runs
        encoded = buffer + tl.load(table + (SHARD_FIELDS + slab) * shards + shard)
        scales = (encoded + tl.load(fields + 4)).to(tl.pointer_type(tl.float32))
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
    buffer: tl.tensor,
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

    encoded = buffer + tl.multiple_of(tl.load(table + SHARD_FIELDS * shards + index), 8)
    scales = (encoded + tl.load(fields + 4)).to(tl.pointer_type(tl.float32))
    unit = tl.load(scales + 2 * (row * tl.cdiv(columns, width) + run), ours, 0.0)
    factor = (unit.to(tl.float64) * tl.load(inverses + matrix, ours, 0.0)).to(tl.float32)
    inside = ours & (column < columns)
    x = tl.load(encoded + row * columns + column, inside, 0.0).to(tl.float32) * factor
    out += matrix * out_strides[0] + out_row * out_strides[1] + first_column + column
    tl.store(out, arithmetic.narrow(x, out.dtype.element_ty), inside)


@triton.jit
def apply(
    table: tl.tensor,
    directions: tl.tensor,
    weights: tl.tensor,
    masters: tl.tensor,
    gains: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    direction_strides: tl.tuple,
    weight_strides: tl.tuple,
    master_strides: tl.tuple,
    gain_stride: tl.tensor,
    factor_stride: tl.tensor,
    index_strides: tl.tuple,
    random_constants: tl.tuple,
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

    The table has each slab's direction, weights and master weights, and the gains and factors of
    its rows. The last three are read only if their strides are not None. To round at random, the
    step counter's place among `weights` and the slab's first flat index follow. `rate_at`, unless
    None, replaces `rate`.
    """
    slab, row, column, _ = _tile(rows, columns, height, width)
    inside = (row < rows) & (column < columns)
    table += (10 + 2 * (index_strides is not None)) * slab
    direction_at = tables.pointer(directions, table, direction_type, aligned)
    direction_at += row * direction_strides[0] + column * direction_strides[1]
    weight_at = tables.pointer(weights, table + 2, weight_type, aligned)
    weight_at += row * weight_strides[0] + column * weight_strides[1]

    x = gain * tl.load(direction_at, inside, 0.0).to(tl.float32)
    if gain_stride is not None:
        gain_at = tables.pointer(gains, table + 6, tl.float32, False) + row * gain_stride
        x *= tl.load(gain_at, row < rows, 0.0)
    w = tl.load(weight_at, inside, 0.0).to(tl.float32)
    if master_strides is not None:
        master_at = tables.pointer(masters, table + 4, tl.float32, aligned)
        master_at += row * master_strides[0] + column * master_strides[1]
        w = arithmetic.current(w, tl.load(master_at, inside, 0.0), weight_type)

    if rate_at is not None:
        rate = tl.load(rate_at).to(tl.float32)
    w = arithmetic.stepped(w, x, rate, decay, cautious)
    if factor_stride is not None:
        factor_at = tables.pointer(factors, table + 8, tl.float32, False) + row * factor_stride
        w *= tl.load(factor_at, row < rows, 0.0)
    if index_strides is not None:
        step = tables.step(weights, table + 10)
        indices = tl.load(table + 11) + row * index_strides[0] + column * index_strides[1]
        w = arithmetic.at_random(w, step, indices, random_constants, weight_type)
    if master_strides is not None:
        tl.store(master_at, w, inside)
    tl.store(weight_at, arithmetic.narrow(w, weight_type), inside)
