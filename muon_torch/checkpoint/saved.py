"""Reads from a checkpoint of any format how its parameters were routed."""

import os
import pathlib
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from muon_core import migrations
from muon_core.routing import ADAMW, MUON
from muon_core.routing.rules import Rule
from muon_torch.checkpoint import record
from muon_torch.checkpoint.migrations import with_how_it_was_ruled
from muon_torch.state.slots import KEYS

# The key of a group's field, once the tree is flat. A flattened group is known by its parameter.
_FIELD = re.compile(rf"((?:.*\.)?)param_groups\.(.+)\.(use_muon|params|param_names|{record.KEY})")
_SLOTS = "momentum", "adam_nu"


def saved_rules(checkpoint: Any, rules: Mapping[str, Any] | None = None) -> dict[str, Rule]:
    """Returns the `rules` under which a checkpoint opens whole, whatever the defaults are now.

    Args:
        checkpoint: An optimizer's `state_dict`, or a tree that holds one. Or the path of one that
            `torch.save` wrote, of a distributed checkpoint, or of an interop file.
        rules: The run's own rules, for what the checkpoint may not show: frozen parameters, and
            the splits of older checkpoints. Without any, the result for such a checkpoint ends
            in `"**": "auto"`, which says that the run had none.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8, bias=False))
        >>> from muon_torch import Muon
        >>> saved_rules(Muon(model, rules={"*": "adamw"}).state_dict())
        {'0.weight': 'adamw'}
    """
    if isinstance(checkpoint, str | os.PathLike):
        if pathlib.Path(checkpoint).is_dir():
            checkpoint = _distributed(checkpoint)
        elif migrations.is_interop(checkpoint):
            return migrations.interop_rules(checkpoint, "torch", rules)
        else:
            checkpoint = torch.load(checkpoint, map_location="meta", weights_only=True)
    flat = dict(_flattened(checkpoint, ""))
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for key, value in flat.items():
        if match := _FIELD.fullmatch(key):
            groups.setdefault((match[1], match[2]), {})[match[3]] = value
    found: dict[str, Rule] = {}
    for (root, label), group in groups.items():
        for name, rule in _rules_of(group, label, f"{root}state", flat):
            if found.setdefault(name, rule) != rule:
                raise ValueError(
                    f"The checkpoint has several optimizers, which route {name!r} differently. "
                    "Load it, and give saved_rules the state_dict of one."
                )
    if not found:
        raise ValueError(
            "The checkpoint has no param_groups of muon_torch.Muon. Give saved_rules the "
            "optimizer's state_dict, or the file or the distributed checkpoint that holds it."
        )
    exact = migrations.rules_for(found, rules)
    is_recorded = any(isinstance(group.get(record.KEY), str) for group in groups.values())
    return exact if is_recorded else with_how_it_was_ruled(exact, rules)


def _rules_of(
    group: Mapping[str, Any], label: str, entries: str, flat: Mapping[str, Any]
) -> Iterator[tuple[str, Rule]]:
    """Yields each parameter's name and rule."""
    if "use_muon" not in group:
        return
    if isinstance(text := group.get(record.KEY), str):
        yield from ((name, x.as_rule) for name, x in record.decode(text).params.items())
        return
    keys = group.get("params", [label])
    names = group.get("param_names", keys) if "params" in group else keys
    for name, key in zip(names, keys, strict=True):
        momentum, moment = (f"{entries}.{key}.{KEYS[x]}" in flat for x in _SLOTS)
        if group["use_muon"] or momentum:
            yield name, MUON
        elif group["use_muon"] is False or moment:  # Otherwise the group has both.
            yield name, ADAMW


def _flattened(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the leaves under the dotted keys that a distributed checkpoint would give them."""
    if isinstance(tree, list | tuple) and any(isinstance(x, Mapping | list | tuple) for x in tree):
        tree = dict(enumerate(tree))
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _flattened(value, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), tree


def _distributed(folder: Any) -> dict[str, Any]:
    """Returns every key of a distributed checkpoint, with the values of just the groups' fields."""
    import torch.distributed.checkpoint as dcp  # It takes a second to import.

    if not pathlib.Path(folder, ".metadata").exists():
        raise ValueError(
            f"{folder} is no distributed checkpoint, since it has no .metadata. Give saved_rules "
            "the optimizer's own file or folder, such as a Trainer's optimizer.pt."
        )
    held = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    fields = dict.fromkeys(filter(_FIELD.fullmatch, held))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(fields, checkpoint_id=folder, no_dist=True)
    return dict.fromkeys(held) | fields
