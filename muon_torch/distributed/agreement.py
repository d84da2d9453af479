"""How ranks agree on a step before it begins, so that all of them run it or all of them raise."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch import devices
from muon_torch.params.layout import Meshes, Peers, is_here


class SyncGroup(NamedTuple):
    """The ranks of one mesh, a device that they can talk on, and which parameters they share."""

    peers: Peers
    device: torch.device
    members: tuple[int, ...]


class Flags(NamedTuple):
    """What the ranks have told each other at the start of a step.

    Attributes:
        trouble: Whether some rank has an error or a change, so that all must `agree` again.
        missing: By parameter, how many ranks have no gradient, where that was read.
        unreduced: The parameters that cannot step because only some ranks have a gradient.
        unlike: Those that cannot step because the ranks' gradients differ in type or placement.
        failed: Whether any group, ours or not, has such a parameter.
    """

    trouble: bool
    missing: dict[int, int]
    unreduced: list[int]
    unlike: list[int]
    failed: bool


class Gradients(NamedTuple):
    """What one rank has found out about its gradients.

    Attributes:
        missing: The parameters that have no gradient here.
        fragile: The parameters that need a gradient on all ranks or on none.
        forms: For each gradient that is not typed and placed like its parameter, a number under
            2^20 that stands for how it is.
    """

    missing: Set[int] = frozenset()
    fragile: Set[int] = frozenset()
    forms: Mapping[int, int] = MappingProxyType({})


def sync_groups(
    params: Sequence[torch.Tensor], meshes: Meshes, shared: Sequence[bool]
) -> list[SyncGroup]:
    """Returns each set of ranks that this one must agree with, smallest first."""
    grids = [meshes.grid(p, s) if is_here(p) else None for p, s in zip(params, shared, strict=True)]
    peers = {frozenset(g.everyone.ranks): g.everyone for g in (meshes.replicas, *grids) if g}
    held = positions_by(frozenset(g.everyone.ranks) if g else None for g in grids)
    found = []
    for ranks, everyone in peers.items():
        positions = held.get(ranks, [])
        device = params[positions[0] if positions else 0].device if params else torch.device("cpu")
        found.append(SyncGroup(everyone, message_device(everyone.group, device), tuple(positions)))
    return sorted(found, key=lambda group: len(group.peers.ranks))


def message_device(group: Any, otherwise: torch.device) -> torch.device:
    """Prefers the CPU for small messages, where reading them does not stall an accelerator."""
    if "cpu:" in (backends := dist.get_backend_config(group)):
        return torch.device("cpu")
    if otherwise.type == "cpu":
        raise ValueError(
            f"The parameters are on the CPU, but their process group has only {backends!r}. "
            "Initialize it with backend='cpu:gloo,cuda:nccl'."
        )
    return otherwise


def all_reduce_flags(
    groups: Sequence[SyncGroup], trouble: bool, gradients: Gradients, must_read: bool
) -> Flags:
    """Compares the ranks' gradients over each group, in one small all-reduce.

    A rank that has all of its gradients, in their usual forms, knows already that every parameter
    will step. On an accelerator it does not read the answer, and so never waits for the device.

    Args:
        groups: Smallest first, so that what one finds reaches those that contain it.
        trouble: Whether this rank needs to `agree` again.
        gradients: What it has found.
        must_read: Whether to read the answer even on an accelerator.
    """
    missing, fragile, forms = gradients
    counts: dict[int, int] = {}
    unreduced: list[int] = []
    unlike: list[int] = []
    failed = False
    for peers, device, members in groups:
        rows = [
            (i in missing, i in fragile, forms.get(i, 0), forms.get(i, 0) ** 2) for i in members
        ]
        message = torch.tensor([*rows, (failed, trouble, 0, 0)], dtype=torch.int64, device="cpu")
        message = message.to(device, non_blocking=True)
        dist.all_reduce(message, group=peers.group)
        if (
            device.type == "cpu"
            or must_read
            or trouble
            or failed
            or not missing.isdisjoint(members)
        ):
            *answers, (any_failed, any_trouble, _, _) = message.tolist()
            for i, (lacking, is_fragile, total, squares) in zip(members, answers, strict=True):
                counts[i], having = lacking, len(peers.ranks) - lacking
                if is_fragile and lacking and having:
                    unreduced.append(i)
                elif having * squares != total**2:  # The variance of the forms is not zero.
                    unlike.append(i)
            failed, trouble = bool(any_failed or unreduced or unlike), bool(any_trouble)
    return Flags(trouble, counts, unreduced, unlike, failed)


def agree(
    groups: Sequence[SyncGroup], describe: Callable[[SyncGroup], list[str]], error: Exception | None
) -> None:
    """Raises on every rank if any has an `error`, or if ranks describe a group differently."""
    descriptions = [[] if error else describe(group) for group in groups]
    if unanimous(groups, error is None, descriptions):
        return
    message = None if error is None else f"Rank {dist.get_rank()}: {error}" if groups else ""
    for group, lines in zip(groups, descriptions, strict=True):
        messages, digests = zip(*_gather(group, (message, _digest(lines))), strict=True)
        message = next(filter(None, messages), None)
        if message is None and len(set(digests)) > 1:
            message = _difference(_gather(group, lines), group)
    for group in groups:  # What one group found has yet to reach those before it.
        message = next(filter(None, _gather(group, message)), None)
    if error is not None:
        raise error
    if message is not None:
        raise ValueError(message)


def unanimous(groups: Sequence[SyncGroup], vote: bool, lines: Sequence[list[str]] = ()) -> bool:
    """Says whether all ranks that these groups connect vote True, and have each group's `lines`."""
    # In a second round, what one group found reaches those before it.
    for index, group in enumerate((*groups, *groups)):
        digest = _digest(lines[index]) if index < len(lines) else 0
        message = torch.tensor([not vote, digest, -digest], dtype=torch.int64, device=group.device)
        dist.all_reduce(message, dist.ReduceOp.MAX, group=group.peers.group)
        is_opposed, most, least = message.tolist()
        vote = not is_opposed and most == -least
    return vote


def _digest(lines: Sequence[str]) -> int:
    return int.from_bytes(hashlib.sha256("\n".join(lines).encode()).digest()[:7])


def _gather(group: SyncGroup, value: Any) -> list[Any]:
    values: list[Any] = [None] * len(group.peers.ranks)
    with devices.made_current(group.device):
        dist.all_gather_object(values, value, group=group.peers.group)
    return values


def _difference(descriptions: list[list[str]], group: SyncGroup) -> str:
    ranks = dist.get_process_group_ranks(group.peers.group)
    other = next(i for i, lines in enumerate(descriptions) if lines != descriptions[0])
    pairs = itertools.zip_longest(descriptions[0], descriptions[other], fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return (
        f"The ranks disagree about the parameters.\n  Rank {ranks[0]} has {ours}\n  Rank "
        f"{ranks[other]} has {theirs}\nGive every rank of a mesh or process_group the same "
        "parameters, in the same order, with the same options."
    )
