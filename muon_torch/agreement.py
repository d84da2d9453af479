"""How ranks agree on a step before it begins, so that all of them run it or all of them raise."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_torch.mesh import Peers


class Circle(NamedTuple):
    """The ranks of one mesh, a device that they can talk on, and which parameters they share."""

    peers: Peers
    device: torch.device
    members: tuple[int, ...]


class Roll(NamedTuple):
    """The answer to a roll call.

    Attributes:
        trouble: Whether some rank has an error or a change, so that all must `agree` again.
        missing: By parameter, how many ranks have no gradient, where that was read.
        unreduced: The parameters that cannot step because only some ranks have a gradient.
        failed: Whether any circle, ours or not, has such a parameter.
    """

    trouble: bool
    missing: dict[int, int]
    unreduced: list[int]
    failed: bool


def talking_device(group: Any, otherwise: torch.device) -> torch.device:
    """Prefers the CPU for small messages, where reading them does not stall an accelerator."""
    if "cpu:" in (backends := dist.get_backend_config(group)):
        return torch.device("cpu")
    if otherwise.type == "cpu":
        raise ValueError(
            f"The parameters are on the CPU, but their process group has only {backends!r}. "
            "Initialize it with backend='cpu:gloo,cuda:nccl'."
        )
    return otherwise


def roll_call(
    circles: Sequence[Circle], trouble: bool, missing: set[int], fragile: set[int]
) -> Roll:
    """Counts missing gradients over each circle, in one small all-reduce.

    A rank that has all of its gradients knows already that every parameter will step. On an
    accelerator it does not read the answer, and so never waits for the device.

    Args:
        circles: Smallest first, so that what one finds reaches those that contain it.
        trouble: Whether this rank needs to `agree` again.
        missing: The parameters that have no gradient here.
        fragile: The parameters that need a gradient on all ranks or on none.
    """
    counts: dict[int, int] = {}
    unreduced: list[int] = []
    failed = False
    for peers, device, members in circles:
        flags = [i in missing for i in members] + [i in fragile for i in members]
        message = torch.tensor([*flags, failed, trouble], dtype=torch.int32)
        message = message.to(device, non_blocking=True)
        dist.all_reduce(message, group=peers.group)
        if device.type == "cpu" or trouble or failed or not missing.isdisjoint(members):
            answer = message.tolist()
            for i, lacking, is_fragile in zip(
                members, answer, answer[len(members) :], strict=False
            ):
                counts[i] = lacking
                if is_fragile and 0 < lacking < len(peers.ranks):
                    unreduced.append(i)
            failed, trouble = bool(answer[-2] or unreduced), bool(answer[-1])
    return Roll(trouble, counts, unreduced, failed)


def agree(
    circles: Sequence[Circle], describe: Callable[[Circle], list[str]], error: Exception | None
) -> None:
    """Raises on every rank if any has an `error`, or if ranks describe a circle differently."""
    message = None if error is None else f"Rank {dist.get_rank()}: {error}" if circles else ""
    for circle in circles:
        lines = [] if error else describe(circle)
        digest = hashlib.sha256("\n".join(lines).encode()).digest()
        messages, digests = zip(*_gather(circle, (message, digest)), strict=True)
        message = next(filter(None, messages), None)
        if message is None and len(set(digests)) > 1:
            message = _difference(_gather(circle, lines), circle)
    for circle in circles:  # What one circle found has yet to reach those before it.
        message = next(filter(None, _gather(circle, message)), None)
    if error is not None:
        raise error
    if message is not None:
        raise ValueError(message)


def _gather(circle: Circle, value: Any) -> list[Any]:
    values: list[Any] = [None] * len(circle.peers.ranks)
    dist.all_gather_object(values, value, group=circle.peers.group)
    return values


def _difference(descriptions: list[list[str]], circle: Circle) -> str:
    ranks = dist.get_process_group_ranks(circle.peers.group)
    other = next(i for i, lines in enumerate(descriptions) if lines != descriptions[0])
    pairs = itertools.zip_longest(descriptions[0], descriptions[other], fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return (
        f"The ranks disagree about the parameters.\n  Rank {ranks[0]} has {ours}\n  Rank "
        f"{ranks[other]} has {theirs}\nGive every rank of a mesh or process_group the same "
        "parameters, in the same order, with the same options."
    )
