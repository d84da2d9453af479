"""How ranks agree on a step before it begins, so that all of them run it or all of them raise."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from muon_core.grouping import positions_by
from muon_torch import devices
from muon_torch.ranks.grid import Grid, Peers


class SyncGroup(NamedTuple):
    """The ranks of one grid, a device that they can talk on, and which parameters they share."""

    peers: Peers
    device: torch.device
    members: list[int]


class Flags(NamedTuple):
    """What the ranks have told each other at the start of a step."""

    trouble: bool  # Whether some rank has an error or a change, so that all must `agree` again.
    having: np.ndarray  # By parameter, whether any rank has a gradient.
    unreduced: list[int]  # Those that cannot step because only some ranks have one.
    unlike: list[int]  # Those that cannot because the ranks' differ in type or placement.
    failed: bool  # Whether any group, ours or not, has such a parameter.


class Gradients(NamedTuple):
    """What one rank has found out about the gradient of each parameter."""

    having: np.ndarray
    lacking: np.ndarray  # An empty slice neither has nor lacks one.
    fragile: np.ndarray  # Whether it needs one on all ranks or on none.
    form: np.ndarray  # Unless it is typed and placed like its parameter, a number under 2^20.
    unsure: np.ndarray  # Whether it is trainable and has none, so that only others can tell.


def sync_groups(
    params: Sequence[tuple[torch.device, Grid | None]], replicas: Grid | None
) -> list[SyncGroup]:
    """Returns each set of ranks that this one must agree with, smallest first."""
    grids = [grid for _, grid in params]
    peers = {frozenset(x.ranks.flat): x for x in dict.fromkeys((replicas, *grids)) if x}
    keys = {x: frozenset(x.ranks.flat) for x in {*grids} if x}
    held = positions_by(keys.get(grid) for grid in grids)  # type: ignore[arg-type]
    found = []
    for ranks, grid in peers.items():
        positions = held.get(ranks, [])
        device = params[positions[0] if positions else 0][0] if params else torch.device("cpu")
        device = message_device(grid.everyone.group, device)
        found.append(SyncGroup(grid.everyone, device, positions))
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
    has, lacks, is_fragile, form, unsure = gradients
    having, failed, ours = has > 0, False, np.stack([has, lacks, is_fragile, form, form**2], 1)
    unreduced: list[int] = []
    unlike: list[int] = []
    for peers, device, members in groups:
        rows = np.concatenate([ours[members], [[failed, trouble, 0, 0, 0]]])
        message = torch.from_numpy(rows).to(device, non_blocking=True)
        dist.all_reduce(message, group=peers.group)
        must_read = must_read or trouble or failed
        if device.type == "cpu" or must_read or unsure[members].any():
            answers = message.cpu().numpy()
            has, lacks, is_fragile, total, squares = answers[:-1].T
            is_unreduced = (is_fragile > 0) & (lacks > 0) & (has > 0)
            unreduced += [members[i] for i in np.flatnonzero(is_unreduced)]
            # The variance of the forms is not zero.
            unlike += [members[i] for i in np.flatnonzero(has * squares != total**2)]
            having[members] = has > 0
            failed, trouble = bool(answers[-1, 0] or unreduced or unlike), bool(answers[-1, 1])
    return Flags(trouble, having, unreduced, unlike, failed)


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
    ranks = group.peers.ranks
    other = next(i for i, lines in enumerate(descriptions) if lines != descriptions[0])
    pairs = itertools.zip_longest(descriptions[0], descriptions[other], fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return (
        f"The ranks disagree about the parameters.\n  Rank {ranks[0]} has {ours}\n  Rank "
        f"{ranks[other]} has {theirs}\nGive every rank of a mesh or process_group the same "
        "parameters, in the same order, with the same options."
    )
