"""Turns our records into plain data and back, so that a pickle names none of their modules."""

import dataclasses
from typing import Any

from muon_core.matrix import Matrix, View
from muon_core.qk_clip import Attention, QKClip
from muon_core.routing import Facts, Param, Route, Router

_KIND = "muon_twins.kind"
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Attention, Facts, Matrix, Param, QKClip, Route, Router, View)
}


def to_plain(value: Any) -> Any:
    """Replaces each record in a tree by its constructor's arguments."""
    if _KINDS.get(name := type(value).__name__) is type(value):
        fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        return {_KIND: name} | to_plain(fields)
    return _mapped(to_plain, value)


def from_plain(value: Any) -> Any:
    """Undoes `to_plain`."""
    value = _mapped(from_plain, value)
    if not (type(value) is dict and _KIND in value):
        return value
    kind = _KINDS[value.pop(_KIND)]
    if not hasattr(kind, "__setstate__"):
        return kind(**value)
    record = object.__new__(kind)  # Its class has had other fields.
    record.__setstate__(value)
    return record


def _mapped(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
