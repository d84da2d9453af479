"""A kernel for batched matrix products that are known to be symmetric.

Each program computes one tile on or below the diagonal and writes it twice, which nearly halves
the arithmetic. `muon_core.tuning` chooses among its forms.
"""

import triton
import triton.language as tl


@triton.jit
def _triangle(rows: tl.tensor) -> tl.tensor:
    return rows * (rows + 1) // 2


@triton.jit
def _row(index: tl.tensor) -> tl.tensor:
    """Returns the row of an entry in a triangle that is numbered row by row."""
    row = tl.sqrt(2 * index.to(tl.float32)).to(tl.int32)  # That row or the next.
    return tl.where(_triangle(row) > index, row - 1, row)


@triton.jit
def _block(index: tl.tensor, side: tl.tensor, group: tl.constexpr) -> tl.tuple:
    """Returns the row and column of a block in a lower triangle that is `side` blocks high.

    The triangle is walked in bands of `group` rows, each column by column. Programs that run at the
    same time then read few different rows of both operands, which stay in the cache.
    """
    top = _row(index) // group * group
    rows = tl.minimum(side - top, group)
    index -= _triangle(top)
    corner = tl.maximum(index - top * rows, 0)  # A band ends in a small triangle of its own.
    is_before = index < top * rows
    row = tl.where(is_before, index % rows, _row(corner))
    return top + row, tl.where(is_before, index // rows, top + corner - _triangle(row))


@triton.jit
def _copied(
    x: tl.tensor, matrix: tl.tensor, row: tl.tensor, term: tl.tensor, by_columns: tl.constexpr
) -> tl.tensor:
    """Returns some rows and terms of a descriptor's matrix. Beyond its edges they are zeros."""
    if by_columns:
        return x.load([matrix, term, row]).reshape(x.block_shape[1], x.block_shape[2]).T
    else:
        return x.load([matrix, row, term]).reshape(x.block_shape[1], x.block_shape[2])


@triton.jit
def _plus(total: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Leaves the compiler no choice of what to fuse, so that all forms round alike."""
    return tl.fma(tl.cast(factor, tl.float32), term.to(tl.float32), total)


@triton.jit
def _finish(
    total: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    out: tl.tensor,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    size: tl.tensor,
    factors: tl.tuple,
) -> None:
    """Adds the other terms to a square tile, rounds it once, and writes it to both sides."""
    if left <= top:
        # Only a tile's corner needs 64 bits, which leaves the registers to the sums.
        rows, columns = tl.arange(0, total.shape[0])[:, None], tl.arange(0, total.shape[0])[None, :]
        below = (matrix * size + top) * size + left
        within, inside = rows * size + columns, (rows < size - top) & (columns < size - left)
        total *= factors[0]
        if c is not None:
            total = _plus(total, factors[1], tl.load(c + below + within, inside, 0.0))
        if d is not None:
            total = _plus(total, factors[2], tl.load(d + below + within, inside, 0.0))
        if left == top:
            if d is not None:
                total += tl.where(rows == columns, factors[3], 0.0)
            result = total.to(out.dtype.element_ty)
            result = tl.where(rows >= columns, result, result.T)
        else:  # Only the last rows and columns of a matrix are ragged, and `left` is not there.
            result = total.to(out.dtype.element_ty)
            above = (matrix * size + left) * size + top
            tl.store(out + above + within, result.T, columns < size - top)
        tl.store(out + below + within, result, inside)


@triton.jit
def kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    out: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    size: tl.tensor,
    inner: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    delta: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    group: tl.constexpr,
    tma: tl.constexpr,
    dense: tl.constexpr,
    by_columns: tl.constexpr,
) -> None:
    """Writes alpha a b^T + beta c + gamma d + delta I to `out`.

    `out`, c and d are contiguous. Without c there is no beta, and without d no gamma or delta.

    With `tma`, a and b are descriptors of the operands as they lie in memory, which may be
    `by_columns`. Otherwise torch passes any strides, and Triton sees what divides them. jax-triton
    hides that, which would leave every load narrow. So JAX passes no strides, but in `dense` a
    number that divides both sizes, for contiguous operands.
    """
    if dense:
        size, inner = size // dense * dense, inner // dense * dense
        elements = tl.cast(size, tl.int64) * inner
        a_strides = (elements, 1, size) if by_columns else (elements, inner, 1)
        b_strides = a_strides

    side, parts = (size + width - 1) // width, width // height
    blocks = side * (side + 1) // 2
    matrix = tl.program_id(0) // parts // blocks
    row, column = _block(tl.program_id(0) // parts % blocks, side, group)
    top, left = row * width + tl.program_id(0) % parts * height, column * width
    if top >= size:
        return

    total = tl.full((height, width), 0.0, tl.float32)
    if tma:
        for start in range(0, inner, depth):
            x = _copied(a, matrix, top, start, by_columns)
            y = _copied(b, matrix, left, start, by_columns)
            total = tl.dot(x, y.T, total, input_precision="ieee")
    else:  # Every index that meets a stride is 64 bits wide.
        rows = (top + tl.arange(0, height)).to(tl.int64)[:, None]
        columns = (left + tl.arange(0, width)).to(tl.int64)[None, :]
        terms, advance = tl.arange(0, depth), tl.full((), depth, tl.int64)
        a += matrix.to(tl.int64) * a_strides[0] + rows * a_strides[1]
        a += terms.to(tl.int64)[None, :] * a_strides[2]
        b += matrix.to(tl.int64) * b_strides[0] + columns * b_strides[1]
        b += terms.to(tl.int64)[:, None] * b_strides[2]
        for start in range(0, inner, depth):
            x = tl.load(a, (rows < size) & (terms[None, :] < inner - start), 0.0)
            y = tl.load(b, (columns < size) & (terms[:, None] < inner - start), 0.0)
            total = tl.dot(x, y, total, input_precision="ieee")
            a += advance * a_strides[2]
            b += advance * b_strides[2]

    matrix, factors = matrix.to(tl.int64), (alpha, beta, gamma, delta)
    if width == height:
        _finish(total, c, d, out, matrix, top, left, size, factors)
    else:
        first, second = total.reshape(height, 2, height).permute(0, 2, 1).split()
        _finish(first, c, d, out, matrix, top, left, size, factors)
        _finish(second, c, d, out, matrix, top, left + height, size, factors)
