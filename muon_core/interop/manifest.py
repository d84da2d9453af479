"""The metadata of a file. Every version that was ever written must stay readable."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from muon_core.errors import FLOAT_DTYPES, check_choice
from muon_core.interop.name_map import NameMap
from muon_core.interop.record import JAX, LAYERS, TORCH, WEIGHT, Record, Run, Spec, refusal
from muon_core.matrix import Matrix, View
from muon_core.routing import ADAMW, FROZEN, MUON, factors
from muon_core.variants import slot_shapes

VERSION = 2
_VERSION_KEY, _RUN_KEY = "muon_twins.version", "muon_twins.run"
_STATE = {MUON: ("momentum",), ADAMW: ("adam_mu", "adam_nu"), FROZEN: ()}
_MOST_STEPS = 2**31 - 1  # JAX counts in int32.
# What reading JSON of another form raises.
MALFORMED = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError

_T = TypeVar("_T")


def key(record: Record, slot: str) -> str:
    """Returns the name of a tensor in the file."""
    return f"{slot}/{record.name}"


def encode(run: Run, name_map: NameMap) -> dict[str, str]:
    """Returns the metadata that describes `run`."""
    described = {
        "framework": run.framework,
        "step": run.step,
        "skipped": run.skipped,
        "names": [entry._asdict() for entry in name_map.entries],
        "parameters": {record.name: _encode_record(record) for record in run.records},
    }
    return {_VERSION_KEY: str(VERSION), _RUN_KEY: json.dumps(described)}


def has_checksum(metadata: Mapping[str, str]) -> bool:
    """Says whether the file's version requires a checksum. Call `decode` first."""
    return int(metadata[_VERSION_KEY]) >= 2


def decode(
    path: str, metadata: Mapping[str, str], tensors: Mapping[str, Spec]
) -> tuple[Run, NameMap]:
    """Undoes `encode`, or raises unless the file has just the tensors that it describes."""
    version = metadata.get(_VERSION_KEY, "")
    if not (version.isdecimal() and len(version) < 10):
        raise ValueError(
            f"{path} is a safetensors file, but no Muon run: it has no {_VERSION_KEY}. Give a file "
            "that interop.save wrote."
        )
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version {VERSION}. "
            "Upgrade muon-twins."
        )
    try:
        described = json.loads(metadata[_RUN_KEY])
        check_choice("framework", described["framework"], (JAX, TORCH))
        parameters = _field(described, "parameters", dict)
        records = tuple(_decode_record(name, parameters[name], tensors) for name in parameters)
        counts = _steps(described, "skipped"), _steps(described, "step")
        run = Run(described["framework"], records, *counts)
        if ahead := next((record for record in records if record.step > run.step), None):
            raise ValueError(f"{ahead.name!r} is at step {ahead.step}, and the run at {run.step}")
        name_map = NameMap.of(
            {
                tuple(e["jax"]): e["torch"] if e["axes"] is None else (e["torch"], e["axes"])
                for e in _field(described, "names", list)
            }
        )
        problems = _tensor_problems(run, tensors)
    except MALFORMED as error:
        problems = [f"its metadata cannot be read ({error!r})"]
    if problems:
        raise refusal(f"{path} is damaged", problems, "Save the run again.")
    return run, name_map


def _encode_record(record: Record) -> dict[str, Any]:
    def fields(view: View | None, *chosen: str) -> dict[str, Any] | None:
        return None if view is None else {name: getattr(view, name) for name in chosen}

    return {
        "shape": record.shape,
        "aliases": record.aliases,
        "layer": record.layer,
        "inputs_first": record.inputs_first,
        "layout": fields(record.layout, "inputs", "outputs"),
        "rule": record.rule,
        "matrices": fields(record.view, "inputs", "outputs", "split", "interleave"),
        "options": record.options,
        "master": "master" in record.tensors,
        "step": record.step,
        "idle": record.idle,
        "lr_scale": record.lr_scale,
        "decay_scale": record.decay_scale,
    }


def _decode_record(name: str, fields: Mapping[str, Any], tensors: Mapping[str, Spec]) -> Record:
    """Checks the type of each field, so that no number in the file sets the size of anything."""
    shape, rule = tuple(_list(fields, "shape", int)), fields["rule"]
    check_choice("layer", fields["layer"], LAYERS)
    check_choice("rule", rule, _STATE)
    layout = view = None
    if fields["layout"] is not None:
        layout = View.of(name, shape, Matrix(*_axes(fields["layout"])))
    if rule == MUON:
        given = fields["matrices"]
        split, interleave = _list(given, "split", int), _field(given, "interleave", int)
        view = View.of(name, shape, Matrix(*_axes(given), split, interleave))
    options, master = _field(fields, "options", dict), _field(fields, "master", bool)
    shapes = dict.fromkeys((WEIGHT, *_STATE[rule], *(["master"] if master else [])), shape)
    shapes |= slot_shapes(options, shape, view.neuron_shape if view else None)
    dtypes = {slot: tensors.get(f"{slot}/{name}", ((), ""))[1] for slot in shapes}
    return Record(
        name,
        tuple(_list(fields, "aliases", str)),
        fields["layer"],
        _field(fields, "inputs_first", bool),
        layout,
        rule,
        view,
        options,
        _steps(fields, "step"),
        {slot: (shapes[slot], dtypes[slot]) for slot in shapes},
        "idle" in fields and _field(fields, "idle", bool),
        _factor(fields, "lr_scale", shape),
        _factor(fields, "decay_scale", shape),
    )


def _field(fields: Mapping[str, Any], name: str, kind: type[_T]) -> _T:
    if type(value := fields[name]) is not kind:
        raise ValueError(f"{name} is {value!r:.50}, which is no {kind.__name__}")
    return value


def _list(fields: Mapping[str, Any], name: str, kind: type[_T]) -> list[_T]:
    return [_field({name: item}, name, kind) for item in _field(fields, name, list)]


def _axes(fields: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    return _list(fields, "inputs", int), _list(fields, "outputs", int)


def _steps(fields: Mapping[str, Any], name: str) -> int:
    if not 0 <= (value := _field(fields, name, int)) <= _MOST_STEPS:
        raise ValueError(f"{name} is {value}, which is no count of steps")
    return value


def _factor(fields: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> factors.Factor | None:
    return None if fields.get(name) is None else factors.stored(name, fields[name], shape)


def _tensor_problems(run: Run, tensors: Mapping[str, Spec]) -> list[str]:
    problems, extra = [], dict(tensors)
    for record in run.records:
        for slot, (shape, dtype) in record.tensors.items():
            name = key(record, slot)
            if extra.pop(name, None) is None:
                problems.append(f"the tensor {name!r} is missing")
            elif tensors[name][0] != shape:
                problems.append(f"the tensor {name!r} has shape {tensors[name][0]}, not {shape}")
            elif slot == "momentum" and record.options.get("momentum_dtype") == "int8":
                if dtype != "int8":
                    problems.append(f"the tensor {name!r} has dtype {dtype}, not int8")
            elif record.rule != FROZEN and dtype not in FLOAT_DTYPES:
                problems.append(f"the tensor {name!r} has dtype {dtype}, which is no float")
    return problems + [f"the tensor {name!r} should not be there" for name in extra]
