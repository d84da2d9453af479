"""Example inputs, and ways to import a library's models without the rest of it."""

import contextlib
import importlib.util
import sys
from unittest import mock

import torch

VOCABULARY = 1000


def images(side, channels=3):
    return torch.randn(2, channels, side, side)


def tokens(length=16):
    return torch.randint(VOCABULARY, (2, length))


@contextlib.contextmanager
def without(*modules, init_of=None):
    """Imports a library without `modules`, which its models do not use, or without an __init__."""
    if init_of:
        sys.modules[init_of] = importlib.util.module_from_spec(importlib.util.find_spec(init_of))
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__spec__=mock.Mock()) for name in absent})
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]
