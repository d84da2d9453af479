"""How the parameters of torch's attention and recurrent layers are named where they are apart."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_ATTENTION = re.compile(r"(.*\.|)(?:in_proj_(weight|bias)|([qkv])_proj_weight)")
_CELL = re.compile(r"(.*\.|)(weight|bias)_([ih])h(?:_l(\d+)(_reverse)?)?")
_PROJECTIONS = {"q": "query", "k": "key", "v": "value"}
# Flax's names for the gates of an LSTM, a GRU and a plain cell, in torch's order.
_GATES = ("i", "f", "g", "o"), ("r", "z", "n"), ("",)


class Parts(NamedTuple):
    """The equal parts of a parameter, each by its name in JAX.

    Attributes:
        names: The names. There is only one if JAX has the parameter whole.
        is_cell_bias: Whether it is one of the two biases that torch adds up in a recurrent cell.
            Flax has only one of them.
    """

    names: tuple[str, ...]
    is_cell_bias: bool = False


def parts(name: str, has: Callable[[str], bool]) -> Parts | None:
    """Reads a torch name. `has` says whether the other side has a parameter of some name."""
    if found := _ATTENTION.fullmatch(name):
        module, leaf, letter = found.groups()
        words = [_PROJECTIONS[letter]] if letter else _PROJECTIONS.values()
        return Parts(tuple(f"{module}{word}.{leaf or 'weight'}" for word in words))
    if not (found := _CELL.fullmatch(name)):
        return None
    module, leaf, side, layer, reverse = found.groups()
    for cell in _cells(module, layer, bool(reverse)):
        for layers in [f"dense_{side}"], *([side + gate for gate in gates] for gates in _GATES):
            if has(f"{cell}{layers[0]}.weight"):
                # NNX spells "if" as "if_".
                spelt = (x + "_" * has(f"{cell}{x}_.weight") for x in layers)
                return Parts(tuple(f"{cell}{x}.{leaf}" for x in spelt), leaf == "bias")
    return None


def _cells(module: str, layer: str | None, is_reverse: bool) -> Iterator[str]:
    """Yields the modules in which Flax could hold one layer and direction of torch's."""
    numbers = {None: [""], "0": ["", "0."]}.get(layer, [f"{layer}."])
    directions = ["backward_rnn."] if is_reverse else ["", "forward_rnn."]
    for number in numbers:
        for direction in directions:
            yield from (f"{module}{number}{direction}{inner}" for inner in ("", "cell."))
