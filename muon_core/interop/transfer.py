"""From a file to a model: first every check, then one tensor at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from muon_core.errors import FLOAT_DTYPES
from muon_core.interop import pairing, pieces
from muon_core.interop.file import Reader
from muon_core.interop.name_map import NameMap
from muon_core.interop.record import JAX, SCHEDULE, WEIGHT, Record, Run, refusal
from muon_core.interop.relayout import Link, Piece
from muon_core.matrix import Matrix
from muon_core.options import DEFAULTS, HALF_DTYPES
from muon_core.routing import ADAMW, FROZEN, MUON, factors, rules
from muon_core.variants import NEURON_SLOTS

# Mean squares and norms.
_UNSIGNED = ("adam_nu", "normuon", "radius", "momentum_scale")


class Transfer:
    """A file that has been found to fit a model and its optimizer.

    Attributes:
        saved: The run in the file.
    """

    def __init__(self, reader: Reader, model: Run, names: Any) -> None:
        """Raises with all that is wrong. Without `names`, the map in the file applies."""
        self.saved, self._reader, self._framework = reader.run, reader, model.framework
        name_map = reader.name_map if names is None else NameMap.of(names)
        matches, problems = pairing.pair(self.saved, model, name_map)
        same_framework = self.saved.framework == model.framework
        links, misfits = pieces.links(matches, same_framework)
        problems += misfits + _option_problems(links)
        self._links: dict[str, list[Link]] = {}
        for link in links:
            self._links.setdefault(link.target.record.name, []).append(link)
            problems += [*_state_problems(link), *_dtype_problems(link, reader)]
        for link in links:
            # JAX has one counter for all parameters.
            step = self.saved.step if model.framework == JAX else self.step(link.target.record.name)
            problems += _step_problems(link.source.record, step)
        if problems:
            remedy = (
                "Nothing was loaded. Use the model, rules and options that the run was saved with, "
                "and pair differing names with names={jax_name: torch_name}."
            )
            remedy += _rules_remedy(links, model, same_framework)
            raise refusal(f"{reader.path} does not fit", problems, remedy)
        if problems := [*_value_problems(reader)]:
            remedy = "Nothing was loaded. Use another copy, or save the run again."
            raise refusal(f"{reader.path} is damaged", problems, remedy)

    def step(self, name: str) -> int:
        """Returns the number of steps that the model's parameter `name` has taken."""
        return max(link.source.record.step for link in self._links[name])

    def slots(self, name: str) -> list[str]:
        """Lists the tensors that the parameter gets, the weight first."""
        links = self._links[name]
        has_state = all(link.source.record.rule != FROZEN for link in links)
        return [*links[0].target.record.tensors] if has_state else [WEIGHT]

    def read(self, name: str, slot: str) -> np.ndarray:
        """Returns a whole tensor in the model's layout, in a type that holds the file's values."""
        links = self._links[name]
        shape, dtype = links[0].target.record.tensors[slot]
        if dtype in FLOAT_DTYPES:
            saved = {link.source.record.dtype for link in links}
            dtype = "float64" if "float64" in {dtype, *saved} else "float32"
        whole = np.empty(shape, dtype)
        for link in links:
            source = link.source.record
            if slot in NEURON_SLOTS:
                whole[link.neuron_box] = self._reader.read(source, slot).ravel()[link.neurons()]
            else:
                whole[link.target.box] = link.move(self._read_box(link, slot))
        return whole

    def _read_box(self, link: Link, slot: str) -> np.ndarray:
        """Weights and master weights both come from the most precise copy: dtypes may differ."""
        source, target = link.source.record, link.target.record
        read = functools.partial(self._reader.read, source, box=link.source.box)
        if slot not in (WEIGHT, "master"):
            return read(slot)
        if "master" not in source.tensors:
            return read(WEIGHT)
        if self._framework == JAX and target.dtype == source.dtype:
            # JAX's weights can be slightly off their masters, and its next step decides if a
            # master is out of date. So it needs both as they were.
            return read(slot)
        master, weight = read("master"), read(WEIGHT).astype(np.float32)
        return np.where(_rounded(master, source.dtype) == weight, master, weight)


def _rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds float32 values to the nearest of `dtype`. NumPy has no bfloat16 to do that with."""
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return x.astype(dtype)
        bits = x.astype(np.float32).view(np.uint32)
        even = bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))
        return (even & np.uint32(0xFFFF0000)).view(np.float32)


def _option_problems(links: list[Link]) -> list[str]:
    """Lists each option that differs, once for all the parameters that have it."""
    affected: dict[str, dict[str, None]] = {}
    for link in links:
        theirs, ours = link.source.record, link.target.record
        for option, saved, given in _options(link) if theirs.rule == ours.rule else ():
            if not _same(saved, given):
                words = f"{option} is {saved!r} in the file, but {given!r}"
                affected.setdefault(words, {})[ours.name] = None
    return [
        f"{words} for {first!r}" + (f" and {len(rest)} more" if rest else "")
        for words, (first, *rest) in affected.items()
    ]


def _options(link: Link) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name and both values of all that must agree.

    An option that one side does not name has its default there. A factor needs both sides.
    """
    theirs, ours = link.source.record, link.target.record
    for option in sorted(theirs.options.keys() | ours.options.keys()):
        default = getattr(DEFAULTS, option, "unknown to this release")
        values = theirs.options.get(option, default), ours.options.get(option, default)
        if values[1] != SCHEDULE:  # A schedule may go on from a number, but not the reverse.
            yield option, *values
    for words, saved, given in (
        ("lr_scale", theirs.lr_scale, ours.lr_scale),
        ("weight_decay_scale (0 under no_decay)", theirs.decay_scale, ours.decay_scale),
    ):
        if saved is not None and given is not None:
            yield words, *_factors(link, saved, given)


def _factors(link: Link, saved: factors.Factor, given: factors.Factor) -> tuple[float, float]:
    """Returns the factors that both sides give one entry: the first where they differ, if any."""

    def of_piece(factor: factors.Factor, piece: Piece) -> np.ndarray:
        return np.broadcast_to(np.float32(factor), piece.record.shape)[piece.box]

    if type(saved) is type(given) is float:
        return saved, given
    theirs, ours = link.move(of_piece(saved, link.source)), of_piece(given, link.target)
    first = np.unravel_index((theirs != ours).argmax(), ours.shape)
    return float(str(theirs[first])), float(str(ours[first]))  # With float32's few digits.


def _same(saved: Any, given: Any) -> bool:
    """Compares numbers as float32, which is how `optax.inject_hyperparams` holds them."""
    if isinstance(saved, list) and isinstance(given, list):
        return len(saved) == len(given) and all(map(_same, saved, given))
    if isinstance(saved, dict) and isinstance(given, dict):  # One side may fuse more matrices.
        return all(_same(saved[shape], given[shape]) for shape in saved.keys() & given.keys())
    if isinstance(saved, float) and isinstance(given, float):
        return bool(np.float32(saved) == np.float32(given))
    return saved == given


def _has_another_rule(link: Link) -> bool:
    theirs, ours = link.source.record, link.target.record
    return theirs.rule != ours.rule and not (theirs.rule == FROZEN and ours.idle)


def _rules_remedy(links: list[Link], model: Run, same_framework: bool) -> str:
    """Spells the file's routing in the model's names, wherever that differs."""
    wanted: dict[str, rules.Rule] = {}
    for link in links:
        theirs, ours = link.source.record, link.target.record
        if _has_another_rule(link) or (theirs.rule == MUON and link.neurons() is None):
            if theirs.view is None:
                wanted[ours.name] = theirs.rule
            elif same_framework and theirs.shape == ours.shape:
                wanted[ours.name] = rules.spell(theirs.view)
            elif not (link.source.part or link.target.part):  # The axes are not the model's.
                spelt = rules.spell(theirs.view)
                wanted[ours.name] = Matrix(split=spelt.split, interleave=spelt.interleave)
    if not wanted:
        return ""
    names = [name for record in model.records for name in (record.name, *record.aliases)]
    found = {glob: rule for glob, (rule, _) in rules.condense(wanted, names).items()}
    return (
        " In the twin that wrote the file, saved_rules(path) returns its routing. For this model, "
        f"put these before any rules of your own: rules={found!r}"
    )


def _value_problems(reader: Reader) -> Iterator[str]:
    for record in reader.run.records:
        for slot in record.tensors.keys() & _UNSIGNED:
            if (reader.read(record, slot) < 0).any():
                yield f"the {slot} of {record.name!r} has negative entries"


def _state_problems(link: Link) -> Iterator[str]:
    theirs, ours = link.source.record, link.target.record
    if _has_another_rule(link):
        yield f"{theirs.name!r} has the rule {theirs.rule!r}, but {ours.name!r} has {ours.rule!r}"
    elif theirs.rule == MUON and link.neurons() is None:
        yield (
            f"{_matrices(theirs)} in the file, but {_matrices(ours)}. Give both the same matrices "
            "with Matrix rules"
        )
    elif "master" in theirs.tensors.keys() - ours.tensors.keys() and ours.dtype in HALF_DTYPES:
        yield f"{ours.name!r} would lose its master weights. Pass master_weights=True"


def _dtype_problems(link: Link, reader: Reader) -> Iterator[str]:
    """Floats may be rounded, but frozen integers must keep their values."""
    theirs, ours = link.source.record, link.target.record
    floats = [record.dtype in FLOAT_DTYPES for record in (theirs, ours)]
    if theirs.dtype == ours.dtype or all(floats):
        return
    if not any(floats) and "int" in theirs.dtype and "int" in ours.dtype:
        values = reader.read(theirs, WEIGHT, link.source.box)
        if np.array_equal(values, values.astype(ours.dtype)):
            return
    yield f"{ours.name!r} has dtype {ours.dtype}, which cannot hold the file's {theirs.dtype}"


def _matrices(record: Record) -> str:
    assert record.view is not None
    shapes = " and ".join(f"{n} of {rows} x {columns}" for n, rows, columns in record.view.matrices)
    axes = f"outputs {record.view.outputs}, interleave {record.view.interleave}"
    return f"{record.name!r} has the matrices {shapes} ({axes})"


def _step_problems(source: Record, step: int) -> Iterator[str]:
    if source.rule == ADAMW and source.step not in (0, step):
        yield (
            f"{source.name!r} has taken {source.step} steps, but would share a counter at {step}, "
            "which changes AdamW's bias correction. Give it a gradient in every step, or freeze it"
        )
