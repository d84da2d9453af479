"""The public surface as data: every signature that docs/api.md lists, and muon-parity's flags."""

import inspect

from muon_parity import cli
from tools import api_reference


def signatures():
    """Returns [name, kind, default] for each parameter of each public function and method."""
    found = {}
    for module in map(api_reference.load, api_reference.MODULES):
        for name, member in api_reference.exports(module):
            if member.__module__.startswith("muon_"):
                found[f"{module.__name__}.{name}"] = _parameters(member)
                for method, function in inspect.getmembers(member, inspect.isfunction):
                    if function.__module__.startswith("muon_") and not method.startswith("_"):
                        found[f"{module.__name__}.{name}.{method}"] = _parameters(function)
    return found


def flags():
    """Returns what muon-parity makes of no arguments: each flag's name and default."""
    return vars(cli._parser().parse_args([]))


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]
