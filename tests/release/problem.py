"""The run that every release stores: three steps before the checkpoint, and two after it.

The values come from integer arithmetic, so no library's random stream can change them.
"""

import hashlib
import math
import pathlib
import zlib

import numpy as np

from muon_parity.oracle import relative_error
from tests.variant_cases import CASES

RELEASES = sorted((pathlib.Path(__file__).parents[1] / "data").glob("release_*"))
BEFORE, AFTER = range(3), range(3, 5)
RATE = 0.05
DECAYS = {"weight_decay": 0.1, "adam_weight_decay": 0.2}
# Name: the type of the weights, and the keywords.
CONFIGS = {
    "default": ("float32", {}),
    "normuon": ("bfloat16", {"normuon": True, "master_weights": True, "weight_decay": 0.1}),
    "variants": ("bfloat16", CASES["all"]),
    "bfloat16": ("bfloat16", DECAYS),
}
# Random bits differ between releases, so these also record one step that rounds to the nearest.
# A second would read the moments that `adam_dtype` has rounded at random.
ROUNDED = ("variants", "bfloat16")
NEXT = AFTER[:1]
NEAREST = {"stochastic_rounding": False}
# The first release stored neither of those.
STORED = [(r, c) for r in RELEASES for c in CONFIGS if r.name != "release_1" or c not in ROUNDED]

# The folders of `rerouted.py`'s models, and their keywords. The rule only repeats a default.
ROUTINGS = {"rerouted": {}, "ruled": {"rules": {"*.bias": "adamw"}}}

# For `reproducible=True`: small, tall, fused, and large enough for a Householder reflection.
EXACT_SHAPES = {"small": (8, 24), "tall": (40, 12), "fused": (24, 16), "large": (12, 520)}
EXACT_SPLIT = (16, 4, 4)
EXACT_CONFIGS = {
    "default": {},
    "cautious": {"weight_decay": 0.3, "cautious_weight_decay": True, "scaling": "spectral"},
    "polar": {"weight_decay": 0.1, "ns_coefficients": "polar_express", "nesterov": False},
}


def label(argument):
    return getattr(argument, "name", argument)


def rerouted_folders(models):
    """Lists the stored runs of these models. Each is release/routing/model."""
    folders = (r / routing / model for r in RELEASES for routing in ROUTINGS for model in models)
    return [folder for folder in folders if folder.exists()]


def short(folder):
    return "-".join(folder.parts[-3:])


def values(shape, *seed):
    """Returns scrambled multiples of 1/128 between -1 and 1, which bfloat16 holds exactly."""
    x = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(zlib.crc32(repr(seed).encode()))
    for _ in range(2):
        x = (x ^ x >> 15) * np.uint32(0x2C1B3C6D)
    return ((x >> 24).astype(np.float32) / 128 - 1).reshape(shape)


def digests(weights):
    return {
        name: hashlib.sha256(np.ascontiguousarray(x, "<f4").tobytes()).hexdigest()
        for name, x in weights.items()
    }


def moved(before, after):
    return {name: np.float64(after[name]) - before[name] for name in before}


def assert_moved_as_recorded(movement, path):
    expected = np.load(path)
    assert movement.keys() == set(expected)
    assert any(expected[name].any() for name in expected)
    for name in expected:
        assert relative_error(movement[name], expected[name]) < 2e-5, name


def assert_resumes(build, source, folder):
    """Loads `folder` into the run that `build(**options)` makes, and checks its next steps."""
    is_rounded = (folder / "nearest.npz").exists()
    run = build(**NEAREST) if is_rounded else build()
    getattr(run, f"from_{source}")(folder)
    assert run.steps_taken() == {len(BEFORE)}
    if not is_rounded:
        assert_moved_as_recorded(run.advance(), folder / "next.npz")
        return run
    before, movement = run.precise_weights(), run.advance(NEXT)
    if source != "pickle":
        assert_moved_as_recorded(movement, folder / "nearest.npz")
        return run

    # A pickle brings its own rounding. Each weight may round the other way, but not on average.
    expected, errors = np.load(folder / "nearest.npz"), []
    for name in expected:
        spacing = (abs(before[name]) + abs(expected[name]) + RATE) / 2**7
        assert (abs(movement[name] - expected[name]) <= spacing).all(), name
        errors.append([np.vdot(x, expected[name]) for x in (movement[name], expected[name])])
    along, whole = np.sum(errors, axis=0)
    assert abs(along / whole - 1) < 0.1
    return run
