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
        missing: By parameter, how many ranks have no gradient. Left out where none lacks it.
        moved: The parameters whose gradient some rank must redistribute.
    """

    trouble: bool
    missing: dict[int, int]
    moved: set[int]


def talking_device(group: Any, otherwise: torch.device) -> torch.device:
    """Prefers the CPU for small messages, where reading them does not stall an accelerator."""
    return torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else otherwise


def roll_call(circles: Sequence[Circle], trouble: bool, missing: set[int], moved: set[int]) -> Roll:
    """Counts missing gradients over each circle, in one small all-reduce.

    A rank that has all of its gradients knows already that every parameter will step. On an
    accelerator it does not read the answer, and so never waits for the device.
    """
    counts: dict[int, int] = {}
    anywhere: set[int] = set()
    for peers, device, members in circles:
        flags = [i in missing for i in members] + [i in moved for i in members] + [trouble]
        message = torch.tensor(flags, dtype=torch.int32).to(device, non_blocking=True)
        dist.all_reduce(message, group=peers.group)
        if device.type == "cpu" or trouble or not missing.isdisjoint(members):
            answer = message.tolist()
            counts |= {i: n for i, n in zip(members, answer, strict=False) if n}
            anywhere |= {i for i, n in zip(members, answer[len(members) :], strict=False) if n}
            trouble = answer[-1] > 0
    return Roll(trouble, counts, anywhere)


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
