"""What each twin would do with its whole model, found without touching the model."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

import muon_jax
import muon_torch
from muon_core.errors import bad_value
from muon_core.interop.record import JAX, TORCH
from muon_core.options import dtype_name
from muon_core.routing import FROZEN, Route, Router
from muon_core.routing.globs import Globs
from muon_jax.backends.target import default_platform
from muon_jax.params import tree
from muon_parity.jax_driver import JaxDriver
from muon_parity.torch_driver import TorchDriver
from muon_torch import devices
from muon_torch.groups import routing

_SYNONYMS = {"lr": "learning_rate", "adam_lr": "adam_learning_rate"}
_FACTORS = "lr_scale", "weight_decay_scale"
_UNTRAINED = "batch_stats", "cache", "intermediates", "perturbations"  # Linen's collections.
_IN_JAX = inspect.signature(muon_jax.muon).parameters.keys()
_IN_TORCH = inspect.signature(muon_torch.Muon).parameters.keys()


@dataclasses.dataclass(frozen=True)
class Twin:
    """One twin and its model.

    Attributes:
        framework: "jax" or "torch".
        routes: Each parameter's route, by name.
        router: The keywords that gave those.
        driver: The class that runs the twin on the model's device.
        platform: The cost model's name for that device.
    """

    framework: str
    routes: dict[str, Route]
    router: Router
    driver: Any
    platform: str

    @property
    def names(self) -> list[str]:
        """Every name that a glob could match."""
        return [name for route in self.routes.values() for name in route.param.spellings]


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with the rates under JAX's names."""
    if "rules" in given:
        raise TypeError("Each twin has rules of its own. Pass jax_rules and torch_rules.")
    for short, long in _SYNONYMS.items():
        if short in given and long in given:
            raise TypeError(f"{short} and {long} are one option. Pass only one of them.")
    options = {_SYNONYMS.get(name, name): x for name, x in given.items()}
    options.setdefault("learning_rate", 1e-3)
    if hasattr(options.get("no_decay"), "__next__"):  # Each twin reads it.
        options["no_decay"] = [*options["no_decay"]]
    return {k: x.tolist() if torch.is_tensor(x) else x for k, x in options.items()}


def keywords(framework: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the options that only the other twin has, the rates and the rules."""
    ours, theirs = (_IN_JAX, _IN_TORCH) if framework == JAX else (_IN_TORCH, _IN_JAX)
    unwanted = {*_SYNONYMS.values(), "jax_rules", "torch_rules", *(theirs - ours)}
    return {name: x for name, x in options.items() if name not in unwanted}


def route(params: Any, model: Any, options: Mapping[str, Any]) -> tuple[Twin, Twin]:
    """Routes both models. An array for a stack in JAX is kept from torch if torch refuses it."""
    first = in_jax(params, options)
    try:
        return first, in_torch(model, options)
    except ValueError:
        rest = dict(options)
    for keyword in filter(options.get, _FACTORS):
        rest[keyword] = {
            glob: x
            for glob, x in options[keyword].items()
            if not np.ndim(x) or Globs([glob]).first(first.names) is None
        }
    return first, in_torch(model, rest)


def has_collections(params: Any) -> bool:
    """Says whether it looks like Linen's variables, with a collection that we do not know."""
    keys = set(params) if isinstance(params, Mapping) else set()
    return "params" in keys and bool(keys - {"params", *_UNTRAINED})


def _parameters(params: Any) -> Any:
    """Leaves out statistics, counters and flags, wherever in the tree the models are."""
    if isinstance(params, Mapping) and "params" in params:
        params = {name: x for name, x in params.items() if name not in _UNTRAINED}
    return tree.trainable(params)


def in_jax(params: Any, options: Mapping[str, Any]) -> Twin:
    """Routes a JAX model as `muon(...).init` would."""
    if isinstance(params, torch.nn.Module):
        raise bad_value("params", type(params), "the JAX model. The torch model comes second")
    rates = {name: options[name] for name in _SYNONYMS.values() if name in options}
    made: Any = muon_jax.muon(**rates, **keywords(JAX, options), rules=options["jax_rules"]).init
    optimizer, params = made.__self__, _parameters(params)
    routes, _ = optimizer.resolve(params)
    leaves = tree.leaves(params)
    # An Equinox model may hold plain numbers. Without x64, JAX narrows an array of float64.
    routes = {
        name: _retyped(route, dtype_name(jax.dtypes.canonicalize_dtype(route.param.dtype)))
        for name, route in routes.items()
        if hasattr(leaves[name], "shape")
    }
    placed = (x for x in leaves.values() if isinstance(x, jax.Array) and x.committed)
    device = next((shard.device for x in placed for shard in x.addressable_shards), None)
    platform = "cpu" if device and device.platform == "cpu" else default_platform()
    return Twin(JAX, routes, optimizer.router, JaxDriver.on(device), platform)


def in_torch(model: Any, options: Mapping[str, Any]) -> Twin:
    """Routes a torch model as `Muon(model)` would. One without gradients counts as frozen."""
    if not isinstance(model, torch.nn.Module):
        raise bad_value("model", type(model), "a torch.nn.Module")
    # An optimizer with no parameters checks the keywords.
    own = keywords(TORCH, options)
    own.update(strict_rules=False, qk_clip=None, process_group=None)
    router = muon_torch.Muon([{"params": []}], rules=options["torch_rules"], **own)._router
    whole = dataclasses.replace(router, strict=True)  # `check_globs` looks at both twins.
    (routed,) = routing.route(routing.as_groups(model), whole)
    routes = {
        route.param.name: route
        if route.param.trainable
        else dataclasses.replace(route, rule=FROZEN, reason="requires_grad=False")
        for route in routed.routes.values()
    }
    driver = TorchDriver.on(next((str(x.device) for x in routed.routes if not x.is_meta), None))
    return Twin(TORCH, routes, router, driver, devices.platform(driver.device))


def check_globs(twins: Sequence[Twin], strict: bool) -> None:
    """Raises if a rule matches nothing in its model, or another glob nothing in either."""
    for twin in twins if strict else ():
        Router(twin.router.rules).check_globs(twin.names)
    shared = dataclasses.replace(twins[0].router, rules=(), strict=strict)
    shared.check_globs([name for twin in twins for name in twin.names])


def _retyped(route: Route, dtype: str) -> Route:
    return dataclasses.replace(route, param=dataclasses.replace(route.param, dtype=dtype))
