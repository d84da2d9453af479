"""Moves a run between PyTorch and JAX, in one safetensors file. See docs/interop.md."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import safetensors
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from muon_core.errors import bad_value, state_misfit
from muon_core.interop.file import Path, Reader, Writer
from muon_core.interop.name_map import Names
from muon_core.interop.record import TORCH, WEIGHT, Record, Run
from muon_core.interop.transfer import Transfer
from muon_core.options import DEFAULTS, dtype_name
from muon_core.routing import FROZEN
from muon_torch import private
from muon_torch.groups.clock import Clock
from muon_torch.groups.options import schedules
from muon_torch.optimizer import Muon
from muon_torch.placement import dtensor, sources
from muon_torch.placement.ddp import Replicas
from muon_torch.placement.source import Held
from muon_torch.ranks import agreement, grid
from muon_torch.ranks.agreement import SyncGroup
from muon_torch.state.on_demand import peek
from muon_torch.state.slots import KEYS, Slots, State

__all__ = ["load", "save"]

_T = TypeVar("_T")


@torch.no_grad()
def save(path: Path, optimizer: Muon, *, names: Names | None = None) -> None:
    """Writes the optimizer's parameters and state to a file that either twin can load.

    Buffers are not stored. A save that fails or is killed leaves any previous file whole. If
    parameters are sharded, every rank must call this, and the lowest one writes. Otherwise no
    other rank is involved.

    Args:
        path: The file to write.
        optimizer: A `Muon`.
        names: JAX names with their torch names, for those that do not pair up on their own. The
            file keeps the map.

    Raises:
        ValueError: If the run cannot be stored.
        OSError: If the file cannot be written. The other ranks then raise a ValueError.
    """
    grids = grid.Grids()
    groups = _sync_groups(optimizer, grids, with_replicas=False)

    def prepare() -> tuple[tuple[dict[str, Slots], Writer], list[str]]:
        held = _holdings(optimizer, saving=True)
        run = _describe(optimizer, held)
        lines = [f"{r.name!r} at step {r.step} with {dict(r.tensors)}" for r in run.records]
        return (held, Writer(run, names)), lines

    def fetch(name: str, slot: str) -> np.ndarray:
        tensor = _current(held[name], peek(optimizer.state, held[name].held), slot)
        return _as_bytes(_gathered(tensor, grids)).cpu().numpy()

    held, writer = _agreed(groups, prepare)
    writes = all(dist.get_rank() == min(group.peers.ranks) for group in groups)
    agreement.agree(groups, lambda _: [], writer.write(path if writes else None, fetch))


@torch.no_grad()
def load(path: Path, optimizer: Muon, *, names: Names | None = None) -> int:
    """Fills the optimizer's parameters and state, in place, from a file that either twin saved.

    Shard the model first. Every rank must call this and be able to read `path`. Dtypes, shardings
    and the groups' rates stay as they are.

    Args:
        path: The file to read.
        optimizer: A `Muon` with the rules and options of the saved run.
        names: JAX names with their torch names; None is the map that the file was saved with.

    Returns:
        The number of steps taken, from which to continue the scheduler.

    Raises:
        ValueError: On every rank, with nothing changed, if the file is damaged or does not fit.
    """
    groups = _sync_groups(optimizer, grid.Grids(), with_replicas=True)

    def prepare() -> tuple[tuple[dict[str, Slots], Transfer], list[str]]:
        held = _holdings(optimizer, saving=False)
        reader = Reader(path, functools.partial(safetensors.safe_open, framework="pt"), _widen)
        transfer = Transfer(reader, _describe(optimizer, held), names)
        return (held, transfer), [f"a file at step {transfer.saved.step}"]

    def restore(name: str, slot: str) -> None:
        param, whole = held[name].held, torch.from_numpy(transfer.read(name, slot))
        if slot == WEIGHT:
            param.copy_(dtensor.like(whole, param, param.dtype, name))
        else:
            saved = {KEYS[slot]: whole, "step": transfer.step(name)}
            optimizer.state.setdefault(param, {}).update(held[name].placed(saved))

    held, transfer = _agreed(groups, prepare)
    for name in held:
        optimizer.state.pop(held[name].held, None)
        for slot in transfer.slots(name):
            restore(name, slot)
    for group in optimizer.param_groups:
        group["skipped_steps"] = transfer.saved.skipped
    optimizer._clock = Clock(transfer.saved.step)
    return transfer.saved.step


def _sync_groups(optimizer: Any, grids: grid.Grids, with_replicas: bool) -> list[SyncGroup]:
    """Returns the ranks that take part, or raises if a file cannot hold this optimizer."""
    if not isinstance(optimizer, Muon):
        raise bad_value("optimizer", type(optimizer), "a muon_torch.Muon, without any wrapper")
    optimizer._catch_up()
    if optimizer._sources.is_flat(optimizer.param_groups):
        raise ValueError(
            "An interop file holds whole parameters, and this optimizer has flat slices of FSDP1 "
            "or DeepSpeed ZeRO. Use the engine's own checkpoints, or FSDP2."
        )
    replicas = optimizer._engine.replicas.stepping().group if with_replicas else None
    listed = map(dtensor.source_of, (*sources.held_by(optimizer.param_groups), *optimizer._frozen))
    places = [(x.device, grids[x.factors]) for x in listed if x.is_here]
    return agreement.sync_groups(places, grids[(replicas,)])


def _agreed(groups: list[SyncGroup], prepare: Callable[[], tuple[_T, list[str]]]) -> _T:
    """Returns what `prepare` made, or raises on every rank if one fails or sees another run."""
    error = None
    lines: list[str] = []
    try:
        made, lines = prepare()
    except (ValueError, OSError) as raised:
        error = raised
    agreement.agree(groups, lambda _: lines, error)
    return made


def _holdings(optimizer: Muon, saving: bool) -> dict[str, Slots]:
    """Returns every parameter by name, after checking that its values are within reach."""
    found = optimizer._sources.find(optimizer.param_groups, optimizer._routes, Replicas())
    options = [*map(optimizer._options, optimizer.param_groups), DEFAULTS]
    for param, route in optimizer._frozen.items():
        now = dataclasses.replace(route.param, dtype=dtype_name(param.dtype))
        found.append(Held(dtensor.source_of(param), dataclasses.replace(route, param=now), -1))

    held: dict[str, Slots] = {}
    for source, route, group in found:
        param = source.held
        name, stored = route.param.name, peek(optimizer.state, param)
        sources.check_not_flat(name, param)
        source.check(name)
        is_hidden = source.spec and not private.spec(param)  # DDP has made it a plain tensor.
        if is_hidden or source.shard.dim is not None or private.is_local_expert(vars(param)):
            raise ValueError(
                f"{name!r} is a tensor-parallel shard or an expert in a plain tensor, and an "
                "interop file holds whole parameters. Use DTensors, with FSDP2 in place of DDP."
            )
        if name in held:
            raise ValueError(f"Two parameters have the name {name!r}. Give Muon their full names.")
        if param.is_meta or param.layout != torch.strided or (saving and not source.is_here):
            raise ValueError(
                f"{name!r} has no dense values on this rank. Materialize the model, and give each "
                "pipeline stage an optimizer and a file of its own."
            )
        if saving and (problems := Slots([Held(source, route, group)], options).problems(stored)):
            raise state_misfit(problems)
        if saving and not (route.param.trainable or stored.get("step", 0)):
            route = dataclasses.replace(route, rule=FROZEN)
        held[name] = Slots([Held(source, route, group)], options)
    return held


def _describe(optimizer: Muon, held: dict[str, Slots]) -> Run:
    records = []
    for x in held.values():
        step = int(peek(optimizer.state, x.held).get("step", 0))
        _, route, group = x.params[0]
        scheduled = schedules(optimizer.param_groups[group])
        # AdamW's group has its own under this name too.
        decays = x.options.weight_decay > 0 or "weight_decay" in scheduled
        records.append(Record.of(route, optimizer._router, x.options, step, decays, scheduled))
    step = max([optimizer._clock.taken, *(record.step for record in records)])
    return Run(TORCH, tuple(records), optimizer.skipped_steps, step)


def _current(slots: Slots, stored: State, slot: str) -> torch.Tensor:
    """Returns a tensor as the next step would see it, whether or not there has been a step."""
    if slot == WEIGHT:
        return slots.held.detach()
    slots.fill(filled := dict(stored))
    x, param = filled[KEYS[slot]].to(slots.held.device), slots.held
    return x.where(x.to(param.dtype) == param, param.to(x.dtype)) if slot == "master" else x


def _gathered(tensor: torch.Tensor, grids: grid.Grids) -> torch.Tensor:
    """Returns the whole tensor. Torch's `full_tensor` can misplace uneven, twice-cut shards."""
    if not isinstance(tensor, DTensor) or (ranks := grids[(tensor.device_mesh,)]) is None:
        return private.local(tensor)
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device_mesh.device_type)
    for box in dtensor.source_of(tensor).boxes():
        whole[box.slices] = private.local(tensor)
    # The largest byte is the holder's own, and unlike a sum it keeps -0.0 and suits replicas.
    dist.all_reduce(_as_bytes(whole), dist.ReduceOp.MAX, group=ranks.everyone.group)
    return whole


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _widen(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
