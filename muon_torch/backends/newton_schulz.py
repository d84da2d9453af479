"""Newton-Schulz on whole matrices on one device: batches by shape, in chunks of bounded memory."""

from collections.abc import Sequence

import torch

from muon_core.grouping import positions_by
from muon_core.newton_schulz.iteration import newton_schulz
from muon_core.newton_schulz.plan import ns_plan
from muon_core.options import Iteration, dtype_name
from muon_torch import backends
from muon_torch.backends.blocks import Blocks
from muon_torch.backends.products import Products, by_columns, concatenate
from muon_torch.devices import full_precision, platform


def check_supported(iteration: Iteration, device: torch.device, dtype: str) -> None:
    """Raises if a parameter of this type cannot be orthogonalized like this on this device."""
    backends.of(iteration.backend).check(device, iteration.dtype_on(platform(device), dtype))


def orthogonalize_batches(
    batches: Sequence[torch.Tensor], eps: float, iteration: Iteration, blocks: Blocks | None = None
) -> list[torch.Tensor]:
    """Orthogonalizes (count, fan_out, fan_in) tensors of one device and one working type.

    It may overwrite them. The results are new tensors. Calls that are given the same `blocks` share
    a workspace.
    """
    results, blocks, first = list(batches), blocks or Blocks(), batches[0]
    where = platform(first.device), dtype_name(first.dtype)
    with full_precision(first.device):
        if iteration.shares_on(*where) and {*map(type, batches)} == {torch.Tensor}:
            ops, dtype = Products(blocks), iteration.dtype_on(*where)
            xs = [ops.cast(ops.normalize(x, eps, iteration.optax_eps)[0], dtype) for x in batches]
            return [x.to(first.dtype) for x in backends.with_kernels().iterate(xs, iteration)]
        wide = [x.mT if x.shape[1] > x.shape[2] else x for x in batches]
        for same in positions_by((x.shape[1:], by_columns(x)) for x in wide).values():
            batch = _in_chunks(concatenate([wide[i] for i in same]), eps, iteration, blocks)
            for i, x in zip(same, batch.split([len(wide[i]) for i in same]), strict=True):
                results[i] = x if wide[i] is batches[i] else x.mT
    return results


def _in_chunks(
    batch: torch.Tensor, eps: float, iteration: Iteration, blocks: Blocks
) -> torch.Tensor:
    _, n, m = batch.shape
    plan = ns_plan(n, m, iteration, platform(batch.device), dtype_name(batch.dtype))
    blocks.edges = plan.edges
    ops = backends.of(iteration.backend).products(blocks)
    dtype = torch.float64 if plan.dtype == "float64" else batch.dtype
    done = (newton_schulz(x.to(dtype), eps, iteration, plan, ops) for x in batch.split(plan.chunk))
    return concatenate([x.to(batch.dtype) for x in done])
