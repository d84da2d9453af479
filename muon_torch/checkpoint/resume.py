"""The `state_dict`: what is saved beside torch's own, and the checks before one is loaded."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from muon_core.errors import state_misfit
from muon_core.options import DEFAULTS, NUMBERS, OPTION_NAMES, Options
from muon_core.routing import Route, Router
from muon_core.variants import VARIANTS
from muon_torch.checkpoint import migrations, record
from muon_torch.describe import layers
from muon_torch.groups.keys import FUNCTION, HalfName
from muon_torch.groups.options import Group, schedules
from muon_torch.placement.source import Held
from muon_torch.placement.sources import held_by
from muon_torch.state import adam_form, slots

# These may be functions, which cannot be stored. So loading keeps the optimizer's own.
_MAY_BE_FUNCTIONS = ("scaling", *NUMBERS)
# A group has a key for these only while they are on.
_OPTIONAL = tuple(name for name in OPTION_NAMES if name not in DEFAULTS.stored())
_KEYWORD_OF_SLOT = {"master": "master_weights"} | {
    slot: variant.keyword for variant in VARIANTS for slot in variant.slots + variant.neuron_slots
}
_ON_PURPOSE = (
    "To change the run on purpose, load the saved 'state' with the 'param_groups' of this "
    "optimizer's own state_dict()."
)


class Resumed(NamedTuple):
    """The groups and routes with which a saved run goes on."""

    groups: list[Group]  # The saved ones, with their options complete.
    routes: list[list[Route]]
    keys: list[Sequence[str]]  # For each route, the keys of its saved state, if those are known.
    steps: int = 0  # How many its schedules had counted.


def packed(group: Group, routes: Sequence[Route], entries: Mapping[Any, Any], steps: int) -> Group:
    """Returns one of torch's packed groups as it is saved. The `entries` must be loaded with it."""
    group = dict(group) | {x: FUNCTION for x in _MAY_BE_FUNCTIONS if callable(group.get(x))}
    if isinstance(group.get("name"), HalfName):
        group["name"] = str(group["name"])
    if record.KEY in group:  # A drop-in's groups have their original's keys, and no others.
        held = [[*slots.ours(entries.get(key, {}))] for key in group["params"]]
        held = held if len(held) == len(routes) else [[]] * len(routes)  # Flat tensors.
        params = {r.param.name: record.Entry.of(r, x) for r, x in zip(routes, held, strict=True)}
        options = {name: group[name] for name in _OPTIONAL if name in group}
        group[record.KEY] = record.Record(group[record.KEY], options, params, steps).encode()
    return group


def check_form(saved: Any) -> None:
    """Raises unless this is an optimizer's `state_dict`."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    is_whole = isinstance(groups, Sequence) and isinstance(saved.get("state"), Mapping)
    if not (is_whole and all(isinstance(x, Mapping) and "params" in x for x in groups or ())):
        found = f"the keys {[*saved][:5]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(
            f"load_state_dict needs a dict with 'state' and 'param_groups', and got {found}. Give "
            "it what the optimizer's state_dict() returned."
        )


def resumed(
    saved: Sequence[Group], groups: list[Group], routed: list[list[Route]], router: Router
) -> Resumed:
    """Returns the saved run, or raises if it has other groups or a keyword contradicts it."""
    if len(saved) != len(groups):
        problems = [f"it has {len(saved)} groups, not {len(groups)}"]
    else:
        problems = [x for i, group in enumerate(groups) for x in _differences(saved[i], group, i)]
    if problems:
        hint = "if it was routed otherwise, pass rules=saved_rules(checkpoint, your rules)"
        raise state_misfit([*problems, hint])
    if not all(record.KEY in group for group in groups) or len(saved) != len(routed):
        return Resumed([*saved], routed, [() for routes in routed for _ in routes])
    if all(isinstance(group.get(record.KEY), str) for group in saved):
        records = [record.decode(group[record.KEY]) for group in saved]
    else:
        records = migrations.records(saved, routed, router)

    run, conflicts = Resumed([], [], [], max(x.steps for x in records)), {}
    for group, then, now, routes in zip(saved, records, groups, routed, strict=True):
        group = migrations.group(then.options | group | {record.KEY: then.skipped_steps})
        for variant in VARIANTS:
            if variant.must_agree and variant.is_on(now) and variant.keyword not in group:
                conflicts[variant.keyword] = f"{variant.keyword} was off"
        if now.get("adam_eps_root") and "adam_eps_root" not in group:
            conflicts["adam_eps_root"] = "adam_eps_root was 0"
        run.groups.append(group)
        run.routes.append([])
        for route, entry in zip(routes, then.entries(routes), strict=True):
            route, differing = record.resumed(route, entry, router) if entry else (route, {})
            for keyword, value in differing.items():
                conflicts.setdefault(keyword, f"{keyword} gave {route.param.name!r} {value!r}")
            run.routes[-1].append(route)
            run.keys.append(entry.keys if entry else ())
    pairs = zip(itertools.chain(*routed), itertools.chain(*run.routes), strict=True)
    # A run that split any head had the keyword, and what it left whole goes on whole.
    if (kept := [now.view == then.view for now, then in pairs if now.per_head]) and not any(kept):
        conflicts["per_head"] = "per_head was off"
    if conflicts:
        raise ValueError(
            f"Nothing was loaded, because in the saved run {', and '.join(conflicts.values())}. "
            f"Build the optimizer with the {' and '.join(conflicts)} of that run. {_ON_PURPOSE}"
        )
    return run


def read(
    saved: Mapping[Any, Any],
    run: Resumed,
    ours: Sequence[Group],
    found: Sequence[Held],
    options_of: Callable[[Group], Options],
    packs: bool,
) -> tuple[list[Group], dict[Any, Any]]:
    """Returns the groups and the `saved` state of the `found` parameters, or raises at a misfit."""
    groups = [merged(*pair) for pair in zip(run.groups, ours, strict=True)]
    options, own = [*map(options_of, groups)], [*map(options_of, ours)]
    by_tensor = {x.held: x for x in slots.by_tensor(found, options)}
    # JSON turns the numbers of the parameters into strings.
    keys = [*map(str, held_by(groups))]
    needs = {key: by_tensor[held] for key, held in zip(keys, held_by(ours), strict=True)}
    entries = {str(key): entry for key, entry in saved.items() if str(key) in needs}
    others = {key: entry for key, entry in saved.items() if str(key) not in needs}
    is_flat = any(x.is_flat for x in needs.values())
    recorded = {} if is_flat else dict(zip(keys, run.keys, strict=True))

    strays = (k for k, entry in others.items() if isinstance(entry, Mapping) and slots.ours(entry))
    problems = [f"the entry {key!r} belongs to no parameter of its groups" for key in strays]
    for key, x in needs.items() if entries else ():
        (_, route, group), entry, held = x.params[0], entries.get(key), recorded.get(key, ())
        if not isinstance(entry, Mapping | None):
            problems.append(f"{x.name!r} has a {type(entry).__name__} for its state")
        elif entry is None and held and not route.param.trainable:
            problems.append(
                f"{x.name!r} was being trained, and its state has not been read: set "
                "requires_grad=True before you load, and freeze it afterwards"
            )
        elif x.is_flat and not x.like.numel():  # FSDP1 hands an empty slice its own state back.
            entries[key] = {}
        elif entry != {}:  # An empty one asks for a new one.
            damage = slots.value_problems(x.name, entry or {})
            if entry and not damage and (x.is_flat or packs):
                entry = entries[key] = adam_form.unpacked(x, entry)
            if not x.is_flat:
                problems += _lost(entry or {}, held, route, options[group], own[group])
            problems += damage if damage and x.is_flat else x.problems(entry or {}) + damage
    if problems:
        raise state_misfit(problems)
    if not (is_flat or any(run.keys)):
        _point_out_gaps(entries, needs)
    placed = {needs[key].held: needs[key].placed(entry) for key, entry in entries.items() if entry}
    return groups, others | placed


def merged(saved: Group, ours: Group) -> Group:
    """Returns a group with the saved options, and our own names and functions."""
    kept: dict[str, Any] = {key: ours[key] for key in ours.keys() & {"param_names"}}
    if isinstance(ours.get("name"), HalfName):
        kept["name"] = ours["name"]
    for name in (x for x in _MAY_BE_FUNCTIONS if saved.get(x) == FUNCTION):
        if not callable(ours.get(name)):
            is_adams = name == "weight_decay" and ours.get("use_muon") is False
            keyword = "adam_weight_decay" if is_adams else name
            raise ValueError(
                f"The state was saved with a function as its {keyword}, and cannot hold that. "
                f"Build the optimizer with the same function as {keyword}, and load again."
            )
        kept[name] = ours[name]
    return ours | saved | kept | schedules(ours)


def _differences(saved: Mapping[str, Any], group: Mapping[str, Any], index: int) -> list[str]:
    """Lists how a saved group differs from ours in what it holds."""
    if len(saved["params"]) != len(group["params"]):
        return [f"group {index} has {len(saved['params'])} parameters, not {len(group['params'])}"]
    if saved.get("use_muon") != group.get("use_muon"):
        return [f"group {index} has use_muon={saved.get('use_muon')}, not {group.get('use_muon')}"]
    if all(isinstance(key, str) for key in saved["params"]):
        return []  # A distributed checkpoint has paired them by name, on any pipeline split.
    names: Sequence[str] = group.get("param_names", ())
    return [
        f"{name!r} would get the state of {other!r} (delete 'param_names' from the saved groups "
        "if it was only renamed)"
        for name, other in zip(names, saved.get("param_names", names), strict=False)
        if name != other and not (layers.is_bare(name) or layers.is_bare(other))
    ]


def _lost(
    entry: Mapping[str, Any], held: Sequence[str], route: Route, saved: Options, ours: Options
) -> list[str]:
    """Lists what was saved and is gone. A distributed checkpoint reads only our own keys."""
    name, unasked = route.param.name, route.state(saved).keys() - route.state(ours).keys()
    if entry and (unread := sorted(_KEYWORD_OF_SLOT.keys() & unasked - entry.keys())):
        keywords = (_KEYWORD_OF_SLOT[slot] for slot in unread)
        given = ", ".join(f"{keyword}={getattr(saved, keyword)!r}" for keyword in keywords)
        return [f"{name!r} was loaded without its {', '.join(unread)}: pass {given} to Muon"]
    needed = {"step", *(slots.KEYS[slot] for slot in route.state(saved))}
    if lost := [key for key in held if key in needed and key not in entry]:
        return [f"{name!r} has lost its {', '.join(lost)} (set its entry to {{}} to start it anew)"]
    return []


def _point_out_gaps(entries: Mapping[str, Any], needs: Mapping[str, slots.Slots]) -> None:
    """Without a record, a parameter that has no entry may just as well have been frozen."""
    lacking = [x.params[0].route.param for key, x in needs.items() if key not in entries]
    names = [param.name for param in lacking if param.trainable]
    if names and any(entry and "step" in entry for entry in entries.values()):
        warnings.warn(f"The state has no entry for {names}, which start anew.", stacklevel=2)
