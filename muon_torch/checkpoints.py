"""The groups of a `state_dict`: what is written beside torch's keys, and which routes they fit.

A `state_dict` does not say how a weight was split or whether it decayed. So where the first release
routed a model differently, we save `skipped_steps` as a float, and an int there is from that
release. A key of its own would not do: `torch.distributed.checkpoint` refuses a checkpoint that
lacks one of our keys, and trainers drop the keys that they do not know.
"""

import collections
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from muon_core.errors import state_misfit
from muon_core.options import Options
from muon_core.routing import Route
from muon_torch import state
from muon_torch.engine import binding
from muon_torch.params.groups import Group
from muon_torch.params.keys import HalfName

Halves = Sequence[tuple[Group, list[Route]]]

# A function cannot be stored, so loading keeps the optimizer's own.
_FUNCTION = "a function"


class Arrangement(NamedTuple):
    """Parameter groups, and the routes of each one's parameters."""

    groups: list[Group]
    routes: list[list[Route]]


def packed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns torch's `state_dict` as we save it.

    Like a module's, it has `_metadata`. That lists each parameter's keys, so that a missing entry
    can be told from a parameter that never had any.
    """
    groups = [_to_saved(group) for group in saved["param_groups"]]
    made: Any = collections.OrderedDict(saved, param_groups=groups)
    keys = (key for group in groups for key in group["params"] if key in saved["state"])
    made._metadata = {"keys": {key: [*state.ours(saved["state"][key])] for key in keys}}
    return made


def check_form(saved: Any) -> None:
    """Raises unless this is an optimizer's `state_dict`."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    has_groups = isinstance(groups, Sequence) and all(
        isinstance(group, Mapping) and "params" in group for group in groups
    )
    if not (has_groups and isinstance(saved.get("state"), Mapping)):
        found = f"the keys {[*saved][:5]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(
            f"load_state_dict needs a dict with 'state' and 'param_groups', and got {found}. Give "
            "it what the optimizer's state_dict() returned."
        )


def _to_saved(group: Group) -> Group:
    """Returns one of torch's packed groups as it is saved."""
    if callable(group.get("scaling")):
        group = group | {"scaling": _FUNCTION}
    if isinstance(group.get("name"), HalfName):
        group = group | {"name": str(group["name"])}
    return group


def read(
    saved: Mapping[str, Any],
    metadata: Mapping[str, Any],
    ours: Arrangement,
    options_of: Callable[[Group], Options],
) -> tuple[list[Group], dict[Any, Any]]:
    """Returns the groups and the state, ready to use, or raises if anything does not fit."""
    if problems := state.group_problems(saved["param_groups"], ours.groups):
        raise state_misfit(problems)
    groups = [merged(*pair) for pair in zip(saved["param_groups"], ours.groups, strict=True)]
    options = [*map(options_of, groups)]
    keys = [key for group in groups for key in group["params"]]
    members = dict(zip(map(str, keys), binding.members(*ours), strict=True))

    # JSON turns the numbers of the parameters into strings.
    entries = {str(key): entry for key, entry in saved["state"].items() if str(key) in members}
    others = {key: entry for key, entry in saved["state"].items() if str(key) not in members}
    strays = (k for k, entry in others.items() if isinstance(entry, Mapping) and state.ours(entry))
    problems = [f"the entry {key!r} belongs to no parameter of its groups" for key in strays]
    problems += _missing(entries, members, metadata)
    found = [(entry, members[key]) for key, entry in entries.items() if entry]
    problems += [p for s, m in found for p in state.problems(s, m.route, options[m.group])]
    if problems:
        raise state_misfit(problems)
    placed = {m.param: state.placed(s, m.param, m.route, options[m.group]) for s, m in found}
    return groups, others | placed


def _missing(
    entries: Mapping[str, Any], members: Mapping[str, binding.Member], metadata: Mapping[str, Any]
) -> list[str]:
    """Lists what was saved and is gone. An empty entry or state asks for a new one."""
    if not entries:
        return []
    if "keys" not in metadata:  # It may just as well have been frozen then.
        lacking = [m.route.param for key, m in members.items() if key not in entries]
        names = [param.name for param in lacking if param.trainable]
        if names and any("step" in entry for entry in entries.values()):
            warnings.warn(f"The state has no entry for {names}, which start anew.", stacklevel=2)
        return []
    return [
        f"{members[str(key)].route.param.name!r} has lost its {', '.join(lost)} (set its entry to "
        "{} to start it anew)"
        for key, held in metadata["keys"].items()
        if str(key) in members and (entry := entries.get(str(key))) != {}
        if (lost := [name for name in held if name not in (entry or ())])
    ]


def merged(saved: Group, ours: Group) -> Group:
    """Returns a group with the saved options, and our own names and functions."""
    kept: dict[str, Any] = {key: ours[key] for key in ours.keys() & {"param_names"}}
    if isinstance(ours.get("name"), HalfName):
        kept["name"] = ours["name"]
    if "skipped_steps" in saved:
        kept["skipped_steps"] = int(saved["skipped_steps"])
    if saved.get("scaling") == _FUNCTION:
        if not callable(ours.get("scaling")):
            raise ValueError(
                "The state was saved with a function as its scaling, and cannot hold that. Build "
                "the optimizer with the same function as scaling, and load again."
            )
        kept["scaling"] = ours["scaling"]
    return ours | saved | kept
