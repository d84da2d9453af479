"""Drop-ins for `torch.optim.Muon` and the `muon-optimizer` package, on our engine.

Their groups hold the originals' keys and no others, so schedulers and checkpoints carry over.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from muon_core.coefficients import PRESETS, Row
from muon_core.errors import bad_value, check_array, check_choice
from muon_core.matrix import Matrix, View
from muon_core.options import OPTION_NAMES, Iteration, Options, check_flag, check_number
from muon_core.routing import ADAMW, MUON, OUT_IN, Param, Route
from muon_core.scalings import Scaling, scale
from muon_torch import optimizer
from muon_torch.checkpoint import resume
from muon_torch.describe import layers
from muon_torch.engine import Engine
from muon_torch.groups import routing
from muon_torch.groups.options import Group, options

__all__ = ["Muon", "MuonWithAuxAdam", "SingleDeviceMuonWithAuxAdam"]

_EPS = 1e-7
_NEAREST = {"stochastic_rounding": False}  # As the originals round.
_AUX_DEFAULTS: dict[bool, Group] = {
    True: {"lr": 0.02, "momentum": 0.95, "weight_decay": 0},
    False: {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0},
}


class _DropIn(optimizer.Muon):
    """Keeps groups as torch does. A subclass gives `_view` and `_options`."""

    # The groups say all that there is to know of the routes, which `_catch_up` makes anew.
    _KEPT = (*(name for name in optimizer.Muon._KEPT if name != "_routes"), "_ns_dtype")

    def __init__(
        self, params: Iterable[Any], defaults: Group, process_group: Any, ns_dtype: Any
    ) -> None:
        super().__init__([{"params": []}], process_group=process_group)
        self._ns_dtype = Options(ns_dtype=ns_dtype).ns_dtype
        self.defaults = defaults
        for group in routing.as_groups(params):
            self.add_param_group(group)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        vars(self).setdefault("_routes", [])
        self._catch_up()

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group in the original's spelling."""
        if "routed" not in param_group:  # That is the empty group which started the base class.
            self._add(param_group)

    def _add(self, group: Group) -> None:
        torch.optim.Optimizer.add_param_group(self, group)
        self.param_groups.pop()  # Torch has completed the group, but it may still be refused.
        self._options(group)
        check_number("lr", group["lr"])
        self._routes.append(self._route_all(group, sum(map(len, self._routes))))
        self.param_groups.append(group)
        names = (route.param.name for route in self._routes[-1])
        self._watch.add(None, dict(zip(group["params"], names, strict=True)))

    def _run(self, inputs: dict[str, Any]) -> None:
        """Updates a parameter as often as its group lists it, as the originals do."""
        super()._run(inputs)
        for group in self.param_groups if self._has_repeats else ():
            seen = set()
            for param in group["params"]:
                if param in seen:
                    self._step_again(param, group)
                seen.add(param)

    def _step_again(self, param: torch.Tensor, group: Group) -> None:
        alone = copy.copy(self)
        alone._engine, alone._routes = Engine(*self._engine.replicas), []
        alone.state, alone._has_stepped = self.state, True
        alone.param_groups = [{k: v for k, v in group.items() if k != "param_names"}]
        alone.param_groups[0]["params"] = [param]
        alone._run({"max_logits": None})

    @property
    def _has_repeats(self) -> bool:
        return any(len({*group["params"]}) < len(group["params"]) for group in self.param_groups)

    def _catch_up(self) -> None:
        """Routes parameters that were appended to a group, which the originals allow."""
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != [*map(len, self._routes)]:
            firsts = itertools.accumulate(sizes, initial=0)
            self._routes = [*map(self._route_all, self.param_groups, firsts)]
            self._engine.forget()

    def _stepping(self) -> tuple[list[Group], list[list[Route]]]:
        if not self._has_repeats:
            return super()._stepping()
        pairs = zip(self.param_groups, self._routes, strict=True)
        once = [dict(zip(group["params"], routes, strict=True)) for group, routes in pairs]
        unique = [g | {"params": [*x]} for g, x in zip(self.param_groups, once, strict=True)]
        return unique, [[*x.values()] for x in once]

    def _as_param_group(self, group: Group) -> Any:
        return group

    def _route_all(self, group: Group, first: int) -> list[Route]:
        params, names = group["params"], group.get("param_names", ())
        named = zip(names, params, strict=True) if len(names) == len(params) else params
        described = layers.describe(named, first)
        return [self._route(described[param], group) for param in params]

    def _iteration(self, chosen: Options, triton_works: bool) -> Iteration:
        return dataclasses.replace(super()._iteration(chosen, triton_works), dtype=self._ns_dtype)

    def _route(self, param: Param, group: Group) -> Route:
        check_array(f"Parameter {param.name!r}", param.dtype)
        view = None if 0 in param.shape else self._view(param, group)
        return Route(param, MUON if view else ADAMW, "its group", decay=True, view=view)

    def _view(self, param: Param, group: Group) -> View | None:
        """Returns the matrices of a parameter, or None if it is for AdamW."""
        raise NotImplementedError


class Muon(_DropIn):
    """`torch.optim.Muon`, with each matrix orthogonalized once on a mesh, in fewer FLOPs.

    The arguments are the original's, and a `state_dict` of either loads into the other. DTensors
    share the work by themselves. Plain tensors do if `process_group` holds their replicas.
    `ns_dtype` is that of `muon_torch.Muon`; the original always uses "bfloat16".

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(4, 8))
        >>> optimizer = Muon([weight], lr=0.02, adjust_lr_fn="match_rms_adamw")
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Row = PRESETS["original"][1][0],
        eps: float = _EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        process_group: Any = None,
        ns_dtype: Any = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults, process_group, ns_dtype)

    def _add(self, group: Group) -> None:
        # Torch lets users keep keys of their own in a group, but these were meant as options.
        ours = {*OPTION_NAMES, "use_muon", "rules", "no_decay", "adam_lr"}
        _refuse(group, ours - self.defaults.keys(), "torch.optim.Muon")
        super()._add(group)

    def _view(self, param: Param, group: Group) -> View:
        if len(param.shape) != 2:
            raise ValueError(
                f"{param.name!r} has shape {param.shape}, and torch.optim.Muon takes only 2-D "
                "parameters. Give it to another optimizer, or use muon_torch.Muon(model)."
            )
        return View.of(param.name, param.shape, OUT_IN)

    def _options(self, group: Group, steps: Any = None) -> Options:
        check_choice("adjust_lr_fn", group["adjust_lr_fn"], (None, "original", "match_rms_adamw"))
        return options(
            group | _NEAREST | {"scaling": group["adjust_lr_fn"] or "original"}, _no_steps
        )


class _ScaledByLastAxes(View):
    """`muon-optimizer` scales by the last two axes, even of a filter that it flattens."""

    def scales(self, scaling: Scaling) -> list[float]:
        return [scale(scaling, *self.shape[-2:])]


class _WithAuxAdam(_DropIn):
    """The groups and numbers that the two classes of `muon-optimizer` share."""

    def _add(self, group: Group) -> None:
        check_flag("use_muon", group.get("use_muon"))
        defaults = _AUX_DEFAULTS[group["use_muon"]]
        unknown = group.keys() - {"params", "use_muon", *defaults}
        _refuse(group, unknown, f"a group with use_muon={group['use_muon']}")
        group.update(defaults | group)
        super()._add(group)

    def _view(self, param: Param, group: Group) -> View | None:
        if not group["use_muon"]:
            return None
        if len(param.shape) < 2:
            raise ValueError(
                f"{param.name!r} has shape {param.shape}, so it is no matrix. Move it to a group "
                "with use_muon=False."
            )
        matrix = Matrix((1, 2, 3), 0) if len(param.shape) == 4 else Matrix(-1, -2)
        return _ScaledByLastAxes.of(param.name, param.shape, matrix)

    def _options(self, group: Group, steps: Any = None) -> Options:
        if group["use_muon"]:
            given = {"momentum": group["momentum"], "eps": _EPS, "scaling": "original"}
        else:
            betas = group["betas"]
            if not (isinstance(betas, tuple | list) and len(betas) == 2):
                raise bad_value("betas", betas, "a pair of numbers")
            given = {"adam_b1": betas[0], "adam_b2": betas[1], "adam_eps": group["eps"]}
        return options(given | _NEAREST | {"weight_decay": group["weight_decay"]}, _no_steps)

    def _iteration(self, chosen: Options, triton_works: bool) -> Iteration:
        # Like Optax, the original adds its epsilon to the norm.
        return dataclasses.replace(super()._iteration(chosen, triton_works), optax_eps=True)


class SingleDeviceMuonWithAuxAdam(_WithAuxAdam):
    """The `muon-optimizer` class of this name: like `MuonWithAuxAdam`, with no process group."""

    def __init__(self, param_groups: Iterable[Group], *, ns_dtype: Any = None) -> None:
        super().__init__(param_groups, {}, None, ns_dtype)


class MuonWithAuxAdam(_WithAuxAdam):
    """The `muon-optimizer` class of this name, which here also takes DTensors or a single process.

    Args:
        param_groups: Groups with `use_muon=True` and any of `lr`, `momentum` and `weight_decay`, or
            with `use_muon=False` and any of `lr`, `betas`, `eps` and `weight_decay`.
        process_group: The ranks on which plain tensors are replicas; None is all, if there are any.
        ns_dtype: As for `muon_torch.Muon`. The original always uses "bfloat16".

    Example:
        >>> layer = torch.nn.Linear(4, 8)
        >>> matrices = {"params": [layer.weight], "use_muon": True, "lr": 0.02}
        >>> optimizer = MuonWithAuxAdam([matrices, {"params": [layer.bias], "use_muon": False}])
    """

    def __init__(
        self, param_groups: Iterable[Group], *, process_group: Any = None, ns_dtype: Any = None
    ) -> None:
        if process_group is None and dist.is_available() and dist.is_initialized():
            process_group = dist.group.WORLD
        param_groups = list(param_groups)
        for group in param_groups:
            if isinstance(group, dict) and group.get("use_muon"):
                # The order in which the original's checkpoints number the matrices.
                group["params"] = sorted(group["params"], key=torch.Tensor.size, reverse=True)
        super().__init__(param_groups, {}, process_group, ns_dtype)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, unless it is only one rank's part of the original's."""
        resume.check_form(state_dict)
        saved = state_dict["state"]
        keys = [k for g in state_dict["param_groups"] if g.get("use_muon") for k in g["params"]]
        is_the_originals = any(s and not torch.is_tensor(s.get("step")) for s in saved.values())
        if is_the_originals and (missing := sum(key not in saved for key in keys)):
            raise ValueError(
                f"The state lacks the momentum of {missing} of {len(keys)} Muon parameters. Each "
                "rank of muon-optimizer saves only its own part: merge the 'state' dicts of all "
                "ranks, and load that on every rank. To start one anew, set its entry to {}."
            )
        super().load_state_dict(state_dict)


def _refuse(group: Group, keys: set[str], what: str) -> None:
    """Raises if `group` has any of `keys`."""
    for key, value in group.items():
        if key in keys:
            raise ValueError(
                f"{key}={value!r} is not an option of {what}. Remove it, or use muon_torch.Muon."
            )


def _no_steps() -> int:
    raise ValueError("A drop-in takes numbers, and no schedules. Use muon_torch.Muon for those.")
