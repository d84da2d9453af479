"""AdamW in one pass, for what torch's fused kernel lacks: other types, masters and options.

One launch covers up to `MOST_PIECES` contiguous pieces of any sizes. Its table begins with the
first program of each, and then has a row for each piece:

```text
0  its entries       1  how many of them in a row have adjacent flat indices in the parameter
2  the first index   3  the indices from one such run to the next     4  where its step counter is
5  the gradient, the weights, both moments and the master weights, as in `muon_kernels.tables`
```
"""

import triton
import triton.language as tl

from muon_kernels import arithmetic, tables

MOST_PIECES = tl.constexpr(64)
_ROW = tl.constexpr(15)


@triton.jit
def _weight_so_far(log_decay: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Returns 1 - decay^step, which float32 would lose three digits of for 0.999."""
    return (1 - tl.exp(step.to(tl.float64) * log_decay)).to(tl.float32)


@triton.jit
def adamw(
    table: tl.tensor,
    addresses: tl.tensor,
    b2: tl.tensor,
    shares: tl.tuple,
    log_decays: tl.tuple,
    eps: tl.tensor,
    eps_root: tl.tensor,
    rate_at: tl.tensor,
    rate: tl.tensor,
    decay: tl.tensor,
    weight_constants: tl.tuple,
    mu_constants: tl.tuple,
    nu_constants: tl.tuple,
    grad_type: tl.constexpr,
    weight_type: tl.constexpr,
    moment_type: tl.constexpr,
    has_masters: tl.constexpr,
    cautious: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Moves both moments and the weights.

    `shares` and `log_decays` are 1 - b and log b for each moment. An array is rounded at random
    unless its constants are None. `rate_at`, unless None, replaces `rate`. `aligned` says that
    every piece begins and ends at multiples of 8 entries and of 16 bytes.
    """
    have_begun = tl.load(table + tl.arange(0, MOST_PIECES)) <= tl.program_id(0)
    piece = tl.sum(have_begun.to(tl.int32)) - 1
    at = (tl.program_id(0) - tl.load(table + piece).to(tl.int32)) * block + tl.arange(0, block)
    table += MOST_PIECES + _ROW * piece
    size = tl.load(table).to(tl.int32)
    if aligned:
        size = size // 8 * 8
    inside, step = at < size, tables.step(addresses, table + 4)
    run = tl.load(table + 1).to(tl.int32)
    indices = tl.load(table + 2) + at // run * tl.load(table + 3) + at % run

    grad = tl.load(tables.pointer(addresses, table + 5, grad_type, aligned) + at, inside, 0.0)
    weight_at = tables.pointer(addresses, table + 7, weight_type, aligned) + at
    mu_at = tables.pointer(addresses, table + 9, moment_type, aligned) + at
    nu_at = tables.pointer(addresses, table + 11, moment_type, aligned) + at
    grad, w = grad.to(tl.float32), tl.load(weight_at, inside, 0.0).to(tl.float32)
    mu = arithmetic.lerp(tl.load(mu_at, inside, 0.0).to(tl.float32), grad, shares[0])
    nu = b2 * tl.load(nu_at, inside, 0.0).to(tl.float32) + shares[1] * grad * grad
    if has_masters:
        master_at = tables.pointer(addresses, table + 13, tl.float32, aligned) + at
        w = arithmetic.current(w, tl.load(master_at, inside, 0.0), weight_type)

    if eps_root is None:
        root = tl.sqrt_rn(nu) / tl.sqrt_rn(_weight_so_far(log_decays[1], step)) + eps
    else:
        root = tl.sqrt_rn(nu / _weight_so_far(log_decays[1], step) + eps_root) + eps
    if rate_at is not None:
        rate = tl.load(rate_at).to(tl.float32)
    x = mu / _weight_so_far(log_decays[0], step) / root
    w = arithmetic.stepped(w, x, rate, decay, cautious)

    if mu_constants is not None:
        mu = arithmetic.at_random(mu, step, indices, mu_constants, moment_type)
        nu = arithmetic.at_random(nu, step, indices, nu_constants, moment_type)
    if weight_constants is not None:
        w = arithmetic.at_random(w, step, indices, weight_constants, weight_type)
    if has_masters:
        tl.store(master_at, w, inside)
    tl.store(mu_at, arithmetic.narrow(mu, moment_type), inside)
    tl.store(nu_at, arithmetic.narrow(nu, moment_type), inside)
    tl.store(weight_at, arithmetic.narrow(w, weight_type), inside)
