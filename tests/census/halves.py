"""Loads the models of one half. Its packages must stay in a process that loads no other half."""

import dataclasses
import importlib
import os
import sys
import warnings
from pathlib import Path

import torch

from tests.census.specimen import Specimen

HALVES = "development", "held_out"


def libraries(half):
    return sorted(path.stem for path in (Path(__file__).parent / half).glob("[a-z]*.py"))


def specimens(half, wanted=()):
    """Yields "library/model" and its specimen, for all or for the libraries and names `wanted`."""
    add_packages(half)
    for library in libraries(half):
        if wanted and library not in {name.partition("/")[0] for name in wanted}:
            continue
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(f"tests.census.{half}.{library}")
        for model, found in vars(module).items():
            name = f"{library}/{model}"
            if isinstance(found, Specimen) and (not wanted or {library, name} & set(wanted)):
                yield name, dataclasses.replace(found, build=seeded(found.build))


def add_packages(half):
    """`make` installs each half's packages in a folder of its own, and torchvision in another."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path += [f"{sys.prefix}/census-{half}", f"{sys.prefix}/census"]
    # See `libraries`: torchvision's descriptions of its compiled operators may not load.
    for name in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
        sys.modules.setdefault(name, type(sys)(name))


def seeded(build):
    def run():
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return build()

    return run
