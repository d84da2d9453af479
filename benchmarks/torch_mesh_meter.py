"""Counts what one rank does: the FLOPs of its products, its collectives, and its memory."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The position of the left factor among each product's arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# Collectives that take their output first, so that what they send comes second.
_OUTPUT_FIRST = ("alltoall", "allgather", "_allgather", "reduce_scatter", "_reduce_scatter")


class Collective(NamedTuple):
    """One collective, and the tensor that this rank handed to it."""

    name: str
    bytes: int
    dtype: torch.dtype


class Meter(TorchDispatchMode):
    """Watches the operations on local tensors, real or meta, while it is entered.

    Attributes:
        flops: Two for each multiply-add of a matrix product.
        collectives: In the order that they started.
        peak_bytes: The most memory that tensors created under the meter held at once.
        host_reads: How often a tensor was read as a Python number.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.peak_bytes = self.host_reads = self._live_bytes = 0
        self.collectives: list[Collective] = []

    @property
    def payload(self) -> int:
        """The bytes handed to collectives, with those that a rank addresses to itself."""
        return sum(collective.bytes for collective in self.collectives)

    def __torch_dispatch__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if DTensor in types:  # DTensor goes first, and comes back with its local operations.
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return result  # DTensor infers shapes by running whole operations on fake tensors.
        namespace, name = str(function).split(".")[:2]
        if name.rstrip("_") in _PRODUCTS:
            left, right = args[_PRODUCTS[name.rstrip("_")] :][:2]
            self.flops += 2 * math.prod(left.shape) * right.shape[-1]
        elif name == "_local_scalar_dense":
            self.host_reads += 1
        elif namespace in ("c10d", "_c10d_functional", "_dtensor") and not _is_bookkeeping(name):
            sent = _tensors(args[namespace == "c10d" and name.startswith(_OUTPUT_FIRST)])
            self.collectives.append(Collective(name, sum(x.nbytes for x in sent), sent[0].dtype))
        self._track_memory(_tensors((args, kwargs)), _tensors(result))
        return result

    def _track_memory(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in known:
                known.add(id(storage))
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())

    def _add_bytes(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _is_bookkeeping(name: str) -> bool:
    return name in ("wait_tensor", "_wrap_tensor_autograd")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
