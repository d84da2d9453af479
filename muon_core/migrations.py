"""Opens what earlier releases stored: the rules of their checkpoints, and their pickled records.

Importing this module, as both twins do, lets `Param` and `Route` unpickle from their former fields.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from muon_core.errors import bad_value
from muon_core.interop import file
from muon_core.interop.file import Path, is_interop
from muon_core.matrix import Matrix
from muon_core.routing import FROZEN, MUON, Facts, Param, Route, Router, globs
from muon_core.routing.records import AUTO, TRANSPOSED
from muon_core.routing.rules import Rule, spell

__all__ = ["has_plain_rules", "interop_rules", "is_interop", "rules_for"]


def has_plain_rules(router: Router) -> bool:
    """Says whether these rules made version 2 leave matrices whole that the defaults split."""
    return bool(router.rules) and all(rule != AUTO for _, rule in router.rules)


def rules_for(found: Mapping[str, Rule], rules: Any = None) -> dict[str, Rule]:
    """Turns the rule of each saved parameter into a value for the `rules` keyword.

    Each glob matches one name. A wider one could catch a parameter that the checkpoint leaves out.

    Args:
        found: The rule of each parameter, by name.
        rules: The run's own rules. They give the matrices wherever `found` says only "muon", and
            route the parameters that it does not name.
    """
    own = Router.of(rules)
    if own.function:
        raise bad_value("rules", rules, "a dict from globs to rules")
    index = globs.Globs(glob for glob, _ in own.rules)
    exact: dict[str, Rule] = {}
    for name, rule in found.items():
        if rule == MUON and (first := index.first([name])) is not None:
            given = own.rules[first][1]
            rule = given if isinstance(given, Matrix) else rule
        exact[globs.escape(name)] = rule
    return exact | {glob: rule for glob, rule in own.rules if glob not in exact}


def interop_rules(path: Path, framework: str, rules: Any = None) -> dict[str, Rule]:
    """Returns the rules that an interop file records, for a reader in "jax" or "torch"."""
    run = file.describe(path)
    if run.framework != framework:
        raise ValueError(
            f"{path} was saved from {run.framework}, so it has that twin's names and axes. Give it "
            "to interop.load. If the routing differs, the error has the rules for your model."
        )
    # One that only had no gradients yet must still be able to train later.
    records = (record for record in run.records if not (record.idle and record.rule == FROZEN))
    return rules_for({r.name: spell(r.view) if r.view else r.rule for r in records}, rules)


def _unpickle_param(param: Param, fields: dict[str, Any]) -> None:
    """Also takes a pickle that has its layer's layout, kind and role beside the facts."""
    facts = fields.get("facts", Facts())
    layout, layer, role = (fields.get(name) for name in ("layout", "layer", "role"))
    if role:
        facts = dataclasses.replace(facts, role=role, layout=layout, layer=None)
    elif layer and not facts.layout:
        layer = TRANSPOSED if "ConvTranspose" in layer else layer
        facts = dataclasses.replace(facts, layout=layout, layer=layer)
    _fill(param, fields | {"facts": facts})


def _unpickle_route(route: Route, fields: dict[str, Any]) -> None:
    facts, unreadable = fields["param"].facts, fields["reason"] == "not trainable"
    _fill(route, {"unreadable": unreadable, "layer": facts.layer, "layout": facts.layout} | fields)


def _fill(record: Param | Route, fields: dict[str, Any]) -> None:
    vars(record).update({k: x for k, x in fields.items() if k in record.__dataclass_fields__})


Param.__setstate__ = _unpickle_param  # type: ignore[attr-defined]
Route.__setstate__ = _unpickle_route  # type: ignore[attr-defined]
