"""The rules under test never decide which entries of two parameters are partners."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import muon_jax
import muon_torch
from muon_jax import Matrix
from muon_parity import assert_same_update
from muon_parity.models import samples
from muon_parity.oracle import relative_error
from parity_tests.ports import advice, failure, modules
from parity_tests.support import slow


@pytest.fixture(autouse=True)
def routes_only(monkeypatch):
    monkeypatch.setattr(samples, "batches", lambda links: ())


def bare(name, shape):
    """Returns two models that hold one parameter, in no known layer."""
    port = modules(experts=nn.ParameterDict({name: torch.zeros(shape)}))
    return {"experts": {name: np.zeros(shape, "f")}}, port


def linears(count, inputs, outputs, bias=False):
    layers = (modules(up=nn.Linear(inputs, outputs, bias)) for _ in range(count))
    return modules(layers=nn.ModuleList(layers))


def rules(in_jax, in_torch):
    return {"jax_rules": in_jax and {"*": in_jax}, "torch_rules": in_torch and {"*": in_torch}}


def real_distance(params, port, order, jax_rules, torch_rules, **options):
    """Steps both twins on one parameter, which torch stores with its axes in this order."""
    rng = np.random.default_rng(0)
    grads = jax.tree.map(lambda x: rng.standard_normal(x.shape, "f"), params)
    transformation = muon_jax.muon(0.5, rules=jax_rules, **options)
    updates, _ = jax.jit(transformation.update)(grads, transformation.init(params), params)
    grad, update = (np.transpose(*jax.tree.leaves(x), order) for x in (grads, updates))
    (weight,) = port.parameters()
    weight.data.zero_()
    weight.grad = torch.tensor(grad.copy())
    muon_torch.Muon(port, 0.5, rules=torch_rules, **options).step()
    return relative_error(weight.detach().numpy(), update)


AMBIGUOUS = [
    ("gate_up_proj", (4, 16, 16), rules(Matrix(1, 2, 2), Matrix(2, 1, 2))),
    ("gate_up_proj", (4, 16, 16), rules(Matrix(1, 2, 2), Matrix(1, 2, 2))),
    ("gate_up_proj", (4, 16, 16), rules(None, Matrix(2, 1, 2))),
    ("w", (16, 16), rules(Matrix(0, 1, 2), Matrix(1, 0, 2))),
    ("w1", (4, 16, 16), rules(None, None) | {"normuon": True}),
    ("w1", (8, 8, 16), rules(Matrix(0, 2), Matrix(1, 2))),
    ("w", (16, 16), rules(None, None) | {"preconditioning": "aol"}),
    ("w", (16, 16), rules(None, None) | {"dion_fraction": 0.5}),
]


@pytest.mark.parametrize("steps", [False, slow(True)])
@pytest.mark.parametrize(("name", "shape", "keywords"), AMBIGUOUS, ids=str)
def test_an_order_that_matters_is_asked_for_and_gives_the_true_verdict(
    name, shape, keywords, steps
):
    models, path = bare(name, shape), f"experts.{name}"
    text = failure(*models, **keywords)
    assert f"it is ambiguous how '{path}'" in text
    assert "Give the order of the axes, as in name_map=" in text
    swapped = {(16, 16): (1, 0), (4, 16, 16): (0, 2, 1), (8, 8, 16): (1, 0, 2)}[shape]
    failed = []
    for order in tuple(range(len(shape))), swapped:
        told, mended = {"name_map": {path: (path, order)}}, {}
        try:
            assert_same_update(*models, **keywords, **told)
        except AssertionError as error:
            mended = advice(str(error))
            assert_same_update(*models, **keywords | mended, **told)
        failed.append(bool(mended))
        if steps:
            assert (real_distance(*models, order, **keywords) > 1e-3) == bool(mended)
            assert real_distance(*models, order, **keywords | mended) < 1e-3
    assert sorted(failed) == [False, True]


@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((16, 16), rules(None, None)),
        ((4, 16, 16), rules(None, None)),
        ((4, 16, 16), rules(Matrix(1, 2), Matrix(1, 2))),
        ((16, 16, 16), rules("adamw", "adamw") | {"normuon": True}),
    ],
    ids=str,
)
def test_an_order_that_changes_nothing_needs_no_word(shape, keywords):
    assert_same_update(*bare("w1", shape), **keywords)


def test_a_bias_shows_where_the_layers_are_whatever_the_rule_says():
    params = {
        "layers": {"up": {"kernel": np.zeros((8, 8, 12), "f"), "bias": np.zeros((8, 12), "f")}}
    }
    port = linears(8, 8, 12, bias=True)
    text = failure(params, port, jax_rules={"*kernel": Matrix(0, 2)})
    assert advice(text)["jax_rules"]["layers.up.kernel"] == Matrix(1, 2)
    assert_same_update(params, port, jax_rules={"*kernel": Matrix(1, 2)})


@pytest.mark.parametrize(("order", "inputs"), [((0, 2, 1), 1), ((1, 2, 0), 0)])
def test_the_axis_of_a_stack_is_asked_for(order, inputs):
    models = {"layers": {"up": {"kernel": np.zeros((8, 8, 12), "f")}}}, linears(8, 8, 12)
    right, wrong = (rules(Matrix(axis, 2), None) for axis in (inputs, 1 - inputs))
    assert "it is ambiguous which axis" in (text := failure(*models, **right))
    assert "name_map={jax_name: (torch_name, (0, 2, 1))}" in text
    told = {"layers.up.kernel": ("layers.up.weight", order)}
    assert_same_update(*models, name_map=told, **right)
    assert "  matrices  " in failure(*models, name_map=told, **wrong)


def test_the_axis_of_a_stack_in_torch_is_asked_for():
    params = {"experts": [{"kernel": np.zeros((8, 12), "f")} for _ in range(8)]}
    models = params, bare("weight", (8, 12, 8))[1]
    assert "it is ambiguous which axis" in failure(*models, **rules(None, Matrix(2, 1)))
    told = {"experts.*.kernel": ("experts.*.weight", (1, 2, 0))}
    assert_same_update(*models, name_map=told, **rules(None, Matrix(0, 1)))
    assert "  matrices  " in failure(*models, name_map=told, **rules(None, Matrix(2, 1)))


def test_the_axis_along_which_parts_are_fused_is_asked_for():
    params = {"experts": {x: {"kernel": np.zeros((4, 16, 8), "f")} for x in ("gate", "up")}}
    models, parts = (params, bare("both", (4, 16, 16))[1]), ("*.gate.kernel", "*.up.kernel")
    keywords = rules(None, Matrix(2, 1, split=2))
    assert "it is ambiguous how" in failure(*models, name_map={parts: "*.both"}, **keywords)
    assert_same_update(*models, name_map={parts: ("*.both", (0, 2, 1))}, **keywords)
    assert "  matrices  " in failure(*models, name_map={parts: ("*.both", (0, 1, 2))}, **keywords)


def test_a_layer_with_equal_sizes_does_not_show_its_axes():
    params, port = {"experts": {"kernel": np.zeros((4, 8, 8), "f")}}, bare("weight", (4, 8, 8))[1]
    port.experts.in_features = port.experts.out_features = 8
    assert "it is ambiguous how" in failure(params, port, normuon=True)


def test_rules_that_spell_out_the_defaults_change_nothing():
    models = bare("w", (8, 24))
    spelt = failure(*models, **rules(Matrix(0, 1), Matrix(1, 0)))
    assert "  matrices  " in spelt
    assert spelt.split("\n\n")[1] == failure(*models).split("\n\n")[1]


def test_a_rule_may_say_that_a_kernel_is_stored_outputs_first():
    models = {"up": {"kernel": np.zeros((12, 8), "f")}}, modules(up=nn.Linear(8, 12, bias=False))
    assert "does not fit" in failure(*models)
    assert_same_update(*models, **rules(Matrix(1, 0), None), normuon=True)
