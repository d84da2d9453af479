"""What other people's code expects to find in a parameter group."""

import collections
import json
import weakref
from typing import Any

_EPSILONS = "eps", "adam_eps"

# What a checkpoint has in place of a function, which it cannot hold.
FUNCTION = "a function"


class ParamGroup(dict[str, Any]):
    """A group that answers for "capturable" without holding that key.

    Checkpoint code asks a file for every key that a group holds, and older files lack this one.
    In AdamW's group, "eps" and "adam_eps" are one option.
    """

    capturable = False
    watcher: weakref.WeakMethod | None = None  # It sees a new "lr", "params" or record first.

    def __missing__(self, key: str) -> bool:
        if key != "capturable":
            raise KeyError(key)
        return self.capturable

    def __setitem__(self, key: str, value: Any) -> None:
        is_saved = type(value) is str  # DeepSpeed copies a saved group's items into ours.
        if is_saved and value == FUNCTION and callable(self.get(key)):
            return
        is_record = is_saved and key == "skipped_steps"
        if (is_record or key in ("lr", "params")) and self.watcher and (watch := self.watcher()):
            value = watch(self, key, value)
        if is_record:
            value = json.loads(value)[key]
        is_adams = key in _EPSILONS and self.get("use_muon") is False
        super().update(dict.fromkeys(_EPSILONS if is_adams else (key,), value))

    def __ior__(self, other: Any) -> "ParamGroup":  # type: ignore[misc, override]
        self.update(other)
        return self

    def update(self, *others: Any, **more: Any) -> None:
        """Sets several keys."""
        for key, value in dict(*others, **more).items():
            self[key] = value

    def __reduce__(self) -> Any:
        items = ((key, str(x) if isinstance(x, HalfName) else x) for key, x in self.items())
        return collections.OrderedDict, (), None, None, items  # For `weights_only`.

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value of a key, or else `default`."""
        return self[key] if key == "capturable" else super().get(key, default)


class HalfName(str):
    """The name of one half of a group that was split.

    It equals the name that the user gave, so code that looks for that name finds both halves. It
    differs from the other half's and is formatted with its rule, so a logger draws two curves.
    """

    rule: str

    def __new__(cls, name: str, rule: str = "") -> "HalfName":
        """Returns `name` for the half that has `rule`."""
        made = super().__new__(cls, name)
        made.rule = rule
        return made

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True and getattr(other, "rule", self.rule) == self.rule

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __format__(self, spec: str) -> str:
        return format(f"{str(self)!s}/{self.rule}", spec)

    __hash__ = str.__hash__
