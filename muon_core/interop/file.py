"""The safetensors file, written and read one tensor at a time."""

import contextlib
import json
import math
import os
import pathlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from muon_core.interop import checksum, manifest
from muon_core.interop.name_map import NameMap
from muon_core.interop.record import JAX, Record, Run, refusal

Path = str | os.PathLike[str]
Box = tuple[slice, ...]

# Name: what safetensors calls it, and its size in bytes.
_DTYPES = {
    "bool": ("BOOL", 1),
    "bfloat16": ("BF16", 2),
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, (code, _) in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # The library refuses more.


class Writer:
    """Writes a run that it has checked.

    The safetensors library wants all tensors in memory at once, so this lays the file out itself:
    the header's length, the header, and then the tensors' bytes.
    """

    def __init__(self, run: Run, names: Any) -> None:
        name_map = NameMap.of(names)
        problems = [
            f"{record.name!r} has dtype {record.dtype}, which is none of {', '.join(_DTYPES)}"
            for record in run.records
            if record.dtype not in _DTYPES
        ]
        if run.framework == JAX:
            problems += name_map.problems([record.name for record in run.records])
        if problems:
            raise refusal("The run cannot be saved", problems, "Nothing was written.")

        # With the widest types first, every tensor is aligned.
        self._order = [(record, slot) for record in run.records for slot in record.tensors]
        self._order.sort(key=lambda item: -_DTYPES[item[0].tensors[item[1]][1]][1])
        metadata = {checksum.KEY: checksum.PLACEHOLDER} | manifest.encode(run, name_map)
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for record, slot in self._order:
            shape, dtype = record.tensors[slot]
            code, size = _DTYPES[dtype]
            start, end = end, end + size * math.prod(shape)
            place = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
            header[manifest.key(record, slot)] = place
        text = json.dumps(header)
        self.header = text + " " * (-len(text) % 8)

    def write(self, path: Path | None, fetch: Callable[[str, str], np.ndarray]) -> OSError | None:
        """Fetches each tensor by name and slot, and writes the file unless `path` is None.

        Fetching may be a collective, so it goes on to the end even if writing fails.

        Returns:
            What kept the file from being written, for the caller to tell the others and raise.
        """
        arrays = (fetch(record.name, slot) for record, slot in self._order)
        failure = None
        if path is not None:
            try:
                with _replacing(pathlib.Path(path)) as file:
                    length = len(self.header).to_bytes(8, "little")
                    signer = checksum.Signer(file, length + self.header.encode())
                    for array in arrays:
                        signer.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                        del array
                    signer.sign()
            except OSError as error:
                failure = error
        for array in arrays:
            del array
        return failure


@contextlib.contextmanager
def _replacing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole and on disk."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_interop(path: Path) -> bool:
    """Says whether `path` is a file that starts as safetensors do: a length, and a JSON object."""
    if not os.path.isfile(path):
        return False
    with pathlib.Path(path).open("rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _LONGEST_HEADER


def describe(path: Path) -> Run:
    """Returns what a file that `is_interop` says of its run. It reads only the header."""
    with pathlib.Path(path).open("rb") as file:
        text = file.read(int.from_bytes(file.read(8), "little"))
    try:
        header = dict(json.loads(text))
        metadata = {key: str(value) for key, value in header.pop("__metadata__", {}).items()}
        tensors = {
            name: (tuple(place["shape"]), _DTYPE_NAMES.get(place["dtype"], "unknown"))
            for name, place in header.items()
        }
    except manifest.MALFORMED as error:
        raise _unreadable(path, error) from error
    return manifest.decode(os.fspath(path), metadata, tensors)[0]


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is truncated, or is no safetensors file ({error}). Give a file that "
        "interop.save wrote."
    )


class Reader:
    """An open file that fits its checksum, and whose tensors are those that its metadata describes.

    Attributes:
        path: Where it is.
        run: What it holds.
        name_map: The map that it was saved with.
    """

    def __init__(
        self, path: Path, safe_open: Callable[[str], Any], widen: Callable[[Any], np.ndarray]
    ) -> None:
        """Takes the library's `safe_open`, and how to turn its tensors into NumPy's own types."""
        self.path, self._widen = os.fspath(path), widen
        pathlib.Path(path).open("rb").close()  # The library's errors do not tell why it cannot.
        try:
            self._file = safe_open(self.path)
        except Exception as error:
            raise _unreadable(self.path, error) from error
        tensors = {}
        for name in self._file.keys():  # noqa: SIM118 (it is no dict)
            lazy = self._file.get_slice(name)
            tensors[name] = tuple(lazy.get_shape()), _DTYPE_NAMES.get(lazy.get_dtype(), "unknown")
        metadata = self._file.metadata() or {}
        self.run, self.name_map = manifest.decode(self.path, metadata, tensors)
        # Either sign is enough, since the damage may be in the other.
        if manifest.has_checksum(metadata) or checksum.KEY in metadata:
            with pathlib.Path(path).open("rb") as file:
                if checksum.of(file) != metadata.get(checksum.KEY):
                    problem = "its bytes have changed since it was saved: the checksum differs"
                    remedy = "Nothing was loaded. Use another copy, or save the run again."
                    raise refusal(f"{self.path} is damaged", [problem], remedy)

    def read(self, record: Record, slot: str, box: Box | None = None) -> np.ndarray:
        """Returns a tensor, or only a box of it."""
        name = manifest.key(record, slot)
        if box is None or all(
            side == slice(0, n) for side, n in zip(box, record.shape, strict=True)
        ):
            return self._widen(self._file.get_tensor(name))
        return self._widen(self._file.get_slice(name)[box])
