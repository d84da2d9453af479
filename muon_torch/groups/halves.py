"""Splits a group that has both rules in two, so that each has a rate for schedulers to move."""

from dataclasses import replace
from typing import Any

from muon_core.routing import ADAMW, FROZEN, MUON, Route
from muon_torch.groups.keys import HalfName
from muon_torch.groups.options import Group, options, plain
from muon_torch.groups.routing import ROUTING_KEYS, Routed


def split(
    routed: Routed, defaults: Group, own_no_decay: bool, ungrouped: Group | None = None
) -> list[tuple[Group, list[Route]]]:
    """Makes one group for each rule."""
    given = routed.given
    halves = {
        rule: {tensor: r for tensor, r in routed.routes.items() if r.rule == rule}
        for rule in (MUON, ADAMW)
    }
    kept = [rule for rule, half in halves.items() if half]
    kept = kept or [ADAMW if given.get("use_muon") is False else MUON]
    if kept == [ADAMW]:
        # With no matrix in the group, the plain words can only be meant for AdamW.
        given = {f"adam_{k}": given[k] for k in ("lr", "weight_decay", "eps") if k in given} | given
        if "weight_decay" in given and not own_no_decay and given.get("no_decay") is None:
            halves[ADAMW] = {t: replace(r, decay=True) for t, r in halves[ADAMW].items()}
    elif "weight_decay" in given and not defaults["adam_weight_decay"] and _is_a_trainers(routed):
        given = {"adam_weight_decay": given["weight_decay"]} | given  # As for any optimizer.

    merged = {k: v for k, v in (defaults | given).items() if k not in ROUTING_KEYS}
    merged |= plain(merged)
    made = []
    for rule in kept:
        group = merged | {"use_muon": rule == MUON, "params": [*halves[rule]], "skipped_steps": 0}
        group["param_names"] = [r.param.name for r in halves[rule].values()]
        if len(kept) > 1 and isinstance(group.get("name"), str):
            group["name"] = HalfName(str(group["name"]), rule)
        adam_lr, adam_decay = group.pop("adam_lr"), group.pop("adam_weight_decay")
        if rule == ADAMW:
            group |= _for_megatron(group, adam_lr) if "is_decoupled_lr" in group else {}
            group |= {"lr": group["lr"] if adam_lr is None else adam_lr, "weight_decay": adam_decay}
            group["eps"] = group["adam_eps"]
        chosen = options(group | (ungrouped or {}))
        for found in halves[rule].values():
            found.state(chosen)  # Raises for what the options cannot cover.
        made.append((group, [*halves[rule].values()]))
    return made


def joined(
    routed: Routed, halves: list[tuple[Group, list[Route]]]
) -> list[tuple[Group, list[Route]]]:
    """Undoes the split of a trainer's group where one set of options serves both halves.

    A trainer that adds a group goes on to set the rate of the last one, and counts on its number.
    """
    if len(halves) < 2 or not _is_a_trainers(routed):
        return halves
    (muon, _), (adamw, _) = halves
    if muon["lr"] is not adamw["lr"] or adamw["weight_decay"] not in (0, muon["weight_decay"]):
        return halves
    live = {x: r for x, r in routed.routes.items() if r.rule != FROZEN}
    decays = {MUON: True, ADAMW: bool(adamw["weight_decay"]) or not muon["weight_decay"]}
    routes = [replace(r, decay=r.decay and decays[r.rule]) for r in live.values()]
    own = {"params": [*live], "param_names": [r.param.name for r in routes], "use_muon": None}
    name = {"name": routed.given["name"]} if "name" in routed.given else {}
    return [(muon | own | name, routes)]


def _is_a_trainers(routed: Routed) -> bool:
    return any(found.param.facts.looked_up for found in routed.routes.values())


def _for_megatron(group: Group, adam_lr: Any) -> Group:
    """Returns what AdamW's half of one of Megatron's groups must have of its own.

    Its scheduler sets each rate from `max_lr` and `min_lr`. Its checkpoints find a group by four
    keys, of which it reads only three.
    """
    follows = adam_lr is not None and group["lr"] and group.get("default_config", True)
    factor = adam_lr / group["lr"] if follows else 1  # `decoupled_lr` stays as it was given.
    limits = {
        key: group[key] and group[key] * factor for key in group.keys() & {"max_lr", "min_lr"}
    }
    return limits | {"is_decoupled_lr": group["is_decoupled_lr"] or None}
