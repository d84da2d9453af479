"""The forms of `rules`, the index of globs, and the rules that an error offers."""

import cProfile
import fnmatch
import pstats

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muon_core.matrix import Matrix
from muon_core.routing import Param, Router, route_groups
from muon_core.routing.globs import Globs


def kernels(shapes):
    return [Param(name, shape, "float32", inputs_first=True) for name, shape in shapes.items()]


def routed(shapes, **options):
    routes = Router.of(**options).route(kernels(shapes))
    return {r.param.name: r.view.matrices if r.rule == "muon" else r.rule for r in routes}


SHAPES = {"a.kernel": (4, 12), "b.kernel": (3, 4, 6), "c.kernel": (4, 4)}
EXPECTED = {"a.kernel": [(1, 8, 4), (2, 2, 4)], "b.kernel": [(4, 6, 3)], "c.kernel": "frozen"}


def test_rules_as_a_yaml_file_gives_them():
    rules = {"a.*": {"split": [8, 2, 2]}, "b.*": {"inputs": [0], "outputs": 2}, "c.*": "frozen"}
    assert routed(SHAPES, rules=rules) == EXPECTED


def test_rules_as_a_function_of_name_and_shape():
    def rules(name, shape):
        if len(shape) == 3:
            return Matrix(0, 2)
        return {"a.kernel": {"split": (8, 2, 2)}, "c.kernel": "frozen"}.get(name)

    shapes = SHAPES | {"lm_head.kernel": (4, 9)}
    assert routed(shapes, rules=rules) == EXPECTED | {"lm_head.kernel": "adamw"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rules": {"a*": {"input": 0, "outputs": 1}}}, r"rules\['a\*'\].*inputs, outputs"),
        ({"rules": {"a*": {"inputs": 0}}}, r"rules\['a\*'\].*one side only"),
        ({"rules": {"a*": None}}, r"rules\['a\*'\]=None"),
        ({"rules": lambda name, shape: True}, r"rules\('a.kernel', \(4, 12\)\)=True"),
        ({"lr_scale": 0.5}, "lr_scale=0.5.*a dict from globs"),
        ({"lr_scale": {"a*": -1}}, r"lr_scale\['a\*'\]=-1"),
        ({"weight_decay_scale": {"a*": "1e-3"}}, r"weight_decay_scale\['a\*'\]='1e-3'"),
        ({"scan_axis": -1}, "scan_axis=-1"),
        ({"scan_axis": True}, "scan_axis=True"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        routed(SHAPES, **options)


def test_a_factor_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"lr_scale has 'd\.\*', which matches nothing"):
        Router.of(lr_scale={"d.*": 2}).check_globs([*SHAPES])


@given(
    st.lists(st.text("ab.*?[]!", max_size=7), max_size=6),
    st.lists(st.text("ab.[]", max_size=6), min_size=1, max_size=2),
)
def test_the_index_finds_what_trying_each_glob_finds(globs, names):
    hits = [i for i, g in enumerate(globs) if any(fnmatch.fnmatchcase(n, g) for n in names)]
    assert Globs(globs).first(names) == min(hits, default=None)


def offer(shapes):
    with pytest.raises(ValueError, match="cannot tell which axes") as raised:
        routed(shapes)
    message = str(raised.value)
    assert len(message.splitlines()) < 20
    return message, eval(message.partition("rules = ")[2], {"Matrix": Matrix})


def test_the_error_has_one_line_for_each_pattern():
    shapes = {f"blocks_{i}.{x}[0]": (2, 4, 6) for i in range(100) for x in ("one", "two")}
    shapes |= {"blocks_100.gate_up_proj.kernel": (4, 6), "blocks_100.two[0]": (4, 6)}
    with_odd_one = routed(shapes, rules=offer(shapes)[1])
    assert with_odd_one["blocks_100.gate_up_proj.kernel"] == [(2, 3, 4)]
    assert with_odd_one["blocks_100.two[0]"] == [(1, 6, 4)]
    assert with_odd_one["blocks_99.two[0]"] == [(2, 6, 4)]
    del shapes["blocks_100.two[0]"]
    assert list(offer(shapes)[1]) == ["blocks_*.one[[]0]", "blocks_*.two[[]0]"]


@pytest.mark.parametrize("axis", [0, 1])
def test_the_offered_rules_for_a_stack_are_those_of_its_scan_axis(axis):
    def stacked(*shape):
        return (*shape[:axis], 3, *shape[axis:])

    shapes = {"embed.embedding": (20, 8), "stack.mix": stacked(8)}
    shapes |= {"stack.gate_up.kernel": stacked(8, 24), "stack.down.kernel": stacked(12, 8)}
    message, rules = offer(shapes)
    assert f"scan_axis={axis}" in message
    assert (
        routed(shapes, rules=rules)
        == routed(shapes, scan_axis=axis)
        == {
            "embed.embedding": "adamw",
            "stack.mix": "adamw",
            "stack.gate_up.kernel": [(6, 12, 8)],
            "stack.down.kernel": [(3, 8, 12)],
        }
    )


def calls_to_route(count, name, glob):
    numbers = range(count, 2 * count)  # No cache has seen these.
    params = kernels({name.format(i): (6, 4) for i in numbers})
    router = Router.of({glob.format(i): "muon" for i in numbers} if glob else None)
    with cProfile.Profile() as profile:
        router.check_globs([param.name for param in params])
        route_groups([(router, [param], None) for param in params])
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("name", "glob"),
    [
        ("layers.{}.up.kernel", "layers.{}.up.kernel"),
        ("layers.{}.up.kernel", "*.{}.*"),
        ("layers.{}.moe.gate.kernel", ""),
        ("Dense_{}.kernel", ""),
        ("w{}", ""),
    ],
)
def test_the_work_grows_in_step_with_groups_and_rules(name, glob):
    assert calls_to_route(800, name, glob) < 5 * calls_to_route(200, name, glob)
