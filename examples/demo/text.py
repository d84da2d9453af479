"""Text as batches of bytes."""

import codecs
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

VOCABULARY = 256
CONTEXT = 64
BATCH = 32
HELD_OUT = 0.1
MIN_BYTES = 10_000

# UTF-32 comes first because its mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def standard_library() -> bytes:
    """Returns text that every Python installation has: the source of its own modules."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return b"".join(module.read_bytes() for module in modules if module.is_file())


def read(path: Path) -> bytes:
    """Returns a file's text, the same whichever byte order mark or line ending it was saved with.

    Without a mark the bytes are kept: the model reads UTF-8 and legacy encodings alike.

    Raises:
        ValueError: The file cannot be read, is not text, or is too short to train on.
    """
    try:
        text = path.read_bytes()
        for encoding, marks in _BYTE_ORDER_MARKS.items():
            if text.startswith(marks):
                text = text.decode(encoding).encode()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Name a text file.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {error.encoding}. Save it as UTF-8.") from error
    if b"\0" in text:
        raise ValueError(f"{path} is not plain text: it has NUL bytes. Unpack or save it as UTF-8.")
    if len(text) < MIN_BYTES:
        raise ValueError(f"{path} has {len(text):,} bytes. Name a file of {MIN_BYTES:,} or more.")
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def split(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens to train on, and a fixed batch from the held-out end of the text."""
    tokens = np.frombuffer(text, np.uint8)
    cut = int(len(tokens) * (1 - HELD_OUT))
    return tokens[:cut], next(batches(tokens[cut:], size=4 * BATCH))


def batches(tokens: np.ndarray, size: int = BATCH) -> Iterator[np.ndarray]:
    """Yields random windows of shape (size, CONTEXT + 1), the same ones on every call."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    random = np.random.default_rng(0)
    while True:
        yield windows[random.integers(len(windows), size=size)].astype(np.int32)
