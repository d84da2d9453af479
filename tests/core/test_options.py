"""Defaults, coefficients, scales and the errors for bad values."""

import math
import pickle
from unittest import mock

import numpy as np
import pytest

from muon_core.coefficients import PRESETS
from muon_core.errors import explains_unknown_options
from muon_core.options import DEFAULTS, Options
from muon_core.scalings import SCALINGS

ORIGINAL = (3.4445, -4.7750, 2.0315)
POLAR_EXPRESS = [
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.875, -1.25, 0.375),
]
YOU = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def rows(coefficients, steps=None):
    return list(Options(ns_coefficients=coefficients, ns_steps=steps).iteration().rows)


@pytest.mark.parametrize(
    ("coefficients", "steps", "expected"),
    [
        ("original", None, [ORIGINAL] * 5),
        ("polar_express", None, POLAR_EXPRESS[:5]),
        ("polar_express", 10, POLAR_EXPRESS + POLAR_EXPRESS[-1:] * 2),
        ("you", None, YOU),
        ("you", 2, YOU[:2]),
        ("deepseek_v4", None, [ORIGINAL] * 8 + [(2, -1.5, 0.5)] * 2),
        ((2, -1, 0), None, [(2, -1, 0)] * 5),
        (np.array(ORIGINAL), np.int64(2), [ORIGINAL] * 2),
        ([ORIGINAL], None, [ORIGINAL]),
        (YOU[:3], None, YOU[:3]),
        (np.array(YOU[:3]), 4, [*YOU[:3], YOU[2]]),
    ],
)
def test_the_rows_of_each_step(coefficients, steps, expected):
    assert rows(coefficients, steps) == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_brings_singular_values_near_one(preset):
    sigma = np.geomspace(0.01, 1, 1000)
    for a, b, c in rows(preset):
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    assert 0.65 < sigma.min() <= sigma.max() < 1.25


def test_the_scales():
    found = {name: (scale(16, 4), scale(4, 16)) for name, scale in SCALINGS.items()}
    assert found == {
        "match_rms_adamw": (0.8, 0.8),
        "original": (2, 1),
        "spectral": (2, 0.5),
        "none": (1, 1),
    }


def test_the_public_defaults():
    off = ["normuon", "cautious_weight_decay", "master_weights", "skip_nonfinite", "reproducible"]
    off += ["hyperball", "offload_state", "diagnostics"]
    assert vars(DEFAULTS) == {
        "momentum": 0.95,
        "nesterov": True,
        "weight_decay": 0.0,
        "scaling": "match_rms_adamw",
        "ns_coefficients": "original",
        "ns_steps": None,
        "eps": 1e-15,
        "ns_dtype": None,
        "ns_method": "auto",
        "momentum_dtype": None,
        "adam_b1": 0.9,
        "adam_b2": 0.95,
        "adam_eps": 1e-8,
        "adam_eps_root": None,
        "adam_weight_decay": 0.0,
        "preconditioning": "frobenius",
        "normuon_b2": 0.95,
        "normuon_eps": 1e-8,
        "share_replicas": True,
        "dion_fraction": None,
        "adam_dtype": None,
        "wire_dtype": None,
        "stochastic_rounding": None,
    } | dict.fromkeys(off, False)


def test_pickled_options_keep_their_meaning():
    nearest = Options(stochastic_rounding=False, momentum_dtype="bfloat16")
    assert pickle.loads(pickle.dumps(nearest)) == nearest
    # The releases pickled the fields. Their False was the default, and they allowed float16.
    fields = vars(nearest) | {"momentum_dtype": "float16", "momentum": 0.5}
    del fields["diagnostics"]
    with mock.patch.object(Options, "__reduce__", lambda _: (object.__new__, (Options,), fields)):
        stored = pickle.dumps(nearest)
    assert vars(pickle.loads(stored)) == vars(Options(momentum=0.5))


def test_numpy_values_become_plain_hashable_data():
    options = Options(
        momentum=np.float32(0.5), eps=np.array(1), ns_dtype=np.float16, ns_coefficients=[[2, -1, 0]]
    )
    plain = Options(momentum=0.5, eps=1.0, ns_dtype="float16", ns_coefficients=((2.0, -1.0, 0.0),))
    assert repr(options) == repr(plain)
    assert hash(options) == hash(plain)


BAD = {
    "momentum": [-0.1, 1.0, math.nan, "0.9", None, True, np.ones(2)],
    "adam_b1": [1],
    "adam_b2": [1.5],
    "normuon_b2": [-1],
    "eps": [0.0, math.inf],
    "adam_eps": [-1e-8],
    "normuon_eps": [0],
    "weight_decay": [-0.1, math.inf],
    "adam_weight_decay": [math.nan],
    "nesterov": [1, "False", None],
    "scaling": ["rms", None, 0.0, True],
    "ns_coefficients": ["dion", (), (1, 2), (1, 2, math.nan), [ORIGINAL, (1, 2)], 3.0, None],
    "ns_steps": [0, -1, 2.5, True],
    "ns_dtype": ["int8", "half"],
    "momentum_dtype": ["complex64"],
    "ns_method": ["svd"],
    "preconditioning": ["spectral"],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, values in BAD.items() for v in values])
def test_a_bad_value_is_named_with_a_remedy(name, value):
    with pytest.raises(ValueError, match="Use ") as raised:
        Options(**{name: value})
    assert f"{name}={value!r}" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normuon", True),
        ("master_weights", True),
        ("preconditioning", "aol"),
        ("ns_dtype", "float16"),
        ("momentum_dtype", "bfloat16"),
    ],
)
def test_reproducible_refuses_what_it_does_not_cover(name, value):
    with pytest.raises(ValueError, match=f"reproducible=True does not cover {name}={value!r}"):
        Options(reproducible=True, **{name: value})


@pytest.mark.parametrize(
    ("given", "meant"),
    [("momentun", "momentum"), ("beta", "momentum"), ("adjust_lr_fn", "scaling")],
)
def test_an_unknown_keyword_is_answered_with_the_right_one(given, meant):
    with pytest.raises(TypeError, match=f"{given}=1. Did you mean {meant}"):
        explains_unknown_options(Options)(**{given: 1})
