"""The file, the pairing and the checks, with NumPy in place of a twin."""

import binascii
import functools
import json
import math
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from muon_core import migrations
from muon_core.interop.file import Reader, Writer
from muon_core.interop.name_map import NameMap
from muon_core.interop.record import Record, Run
from muon_core.interop.transfer import Transfer
from muon_core.matrix import Matrix
from muon_core.options import Options
from muon_core.routing import Param, Router

safe_open = functools.partial(safetensors.safe_open, framework="np")
JAX = {"up.kernel": (4, 6), "up.bias": (6,)}
TORCH = {"up.weight": (6, 4), "up.bias": (6,)}


def run(framework, shapes, rules=None, dtype="float32", aliases=None, routing=(), **options):
    params = []
    for name, shape in shapes.items():
        first = name.endswith("kernel")
        tied = (aliases or {}).get(name, ())
        params.append(Param(name, shape, dtype, inputs_first=first, aliases=tied))
    router, decays = Router.of(rules, **dict(routing)), "weight_decay" in options
    records = [Record.of(r, router, Options(**options), 5, decays) for r in router.route(params)]
    return Run(framework, tuple(records), step=5)


def values(name, shape, dtype="float32"):
    return (np.arange(math.prod(shape)) + sum(name.encode())).reshape(shape).astype(dtype)


def write(path, saved, names=None, spy=lambda: None):
    tensors = {record.name: record.tensors for record in saved.records}

    def fetch(name, slot):
        spy()
        return values(name, *tensors[name][slot])

    return Writer(saved, names).write(path, fetch)


def transfer(path, model, names=None):
    return Transfer(Reader(path, safe_open, np.asarray), model, names)


@pytest.fixture
def path(tmp_path):
    assert write(tmp_path / "run", run("jax", JAX)) is None
    return tmp_path / "run"


def rewrite(path, change):
    """Changes the tensors or the metadata with the library alone, as a file of version 1."""
    tensors = safetensors.numpy.load_file(path)
    with safe_open(path) as file:
        metadata = file.metadata() | {"muon_twins.version": "1"}
    del metadata["muon_twins.crc32"]
    change(tensors, metadata)
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


def test_the_library_reads_what_we_write_and_we_read_what_it_writes(path):
    tensors = safetensors.numpy.load_file(path)
    assert tensors.keys() == {
        *("weight/up.kernel", "momentum/up.kernel"),
        *("weight/up.bias", "adam_mu/up.bias", "adam_nu/up.bias"),
    }
    np.testing.assert_array_equal(tensors["weight/up.kernel"], values("up.kernel", (4, 6)))
    rewrite(path, lambda *_: None)
    loaded = transfer(path, run("torch", TORCH)).read("up.weight", "momentum")
    np.testing.assert_array_equal(loaded, values("up.kernel", (4, 6)).T)


def test_scalars_and_empty_parameters_move(path):
    write(path, run("jax", {"gain": (), "none.kernel": (0, 3)}))
    loaded = transfer(path, run("torch", {"gain": (), "none.weight": (3, 0)}))
    assert loaded.read("gain", "adam_nu") == values("gain", ())
    assert loaded.read("none.weight", "weight").shape == (3, 0)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated, or is no safetensors file"):
        transfer(path, run("torch", TORCH))


def test_the_checksum_is_the_crc32_of_all_other_bytes(path):
    data = path.read_bytes()
    assert int(data[47:55], 16) == binascii.crc32(data[:47] + data[55:])


def test_any_changed_byte_is_an_error(path):
    write(path, run("jax", {"é.kernel": (2, 2)}))
    data = path.read_bytes()
    # These keep the header's meaning, or make it that of version 1.
    swaps = {ord(" "): ord("\n"), ord("e"): ord("E"), ord("2"): ord("1")}
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(data):
            for other in (byte ^ 1, swaps.get(byte, byte ^ 0x80)):
                os.pwrite(file.fileno(), bytes([other]), place)
                with pytest.raises(ValueError, match=re.escape(str(path))):
                    Reader(path, safe_open, np.asarray)
            os.pwrite(file.fileno(), bytes([byte]), place)
    assert Reader(path, safe_open, np.asarray).run.step == 5


def test_a_file_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        transfer(tmp_path / "absent", run("torch", TORCH))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, m: m.clear() or m.update(format="pt"), "but no Muon run"),
        (lambda _, m: m.update({"muon_twins.version": "3"}), "version 3.*Upgrade"),
        (lambda _, m: m.update({"muon_twins.version": "2"}), "the checksum differs"),
        (lambda _, m: m.update({"muon_twins.run": "{"}), "metadata cannot be read"),
        (lambda _, m: m.update({"muon_twins.run": "[]"}), "metadata cannot be read"),
        (lambda t, _: t.pop("adam_nu/up.bias"), "'adam_nu/up.bias' is missing"),
        (lambda t, _: t.update(more=np.ones(1)), "'more' should not be there"),
        (lambda t, _: t.update({"weight/up.bias": np.ones(5)}), r"shape \(5,\), not \(6,\)"),
        (lambda t, _: t.update({"adam_mu/up.bias": np.ones(6, int)}), "is no float"),
    ],
)
def test_a_foreign_or_damaged_file(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        transfer(path, run("torch", TORCH))


def edit(path, change):
    """Changes the run's description."""

    def change_metadata(_, metadata):
        change(described := json.loads(metadata["muon_twins.run"]))
        metadata["muon_twins.run"] = json.dumps(described)

    rewrite(path, change_metadata)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("parameters", [0, 7]),
        ("parameters", []),
        ("names", {}),
        *(("step", x) for x in (math.nan, -1, [1, 2, 3], 2**31, 4, True)),
        ("skipped", 10**30),
        *(("parameters/up.kernel/step", x) for x in (math.nan, -1, [1, 2, 3], 6)),
        ("parameters/up.kernel/master", 10**12),
        ("parameters/up.kernel/aliases", "abc"),
        ("parameters/up.kernel/rule", "auto"),
        ("parameters/up.kernel/options", []),
        ("parameters/up.kernel/lr_scale", math.nan),
        ("parameters/up.kernel/decay_scale", "1"),
        ("parameters/up.kernel/matrices/split", 10**12),
        ("parameters/up.kernel/matrices/inputs", None),
        ("parameters/up.kernel/matrices/interleave", 10**12),
    ],
    ids=str,
)
def test_a_field_of_the_wrong_kind(path, place, value):
    *outer, field = place.split("/")
    edit(
        path, lambda described: functools.reduce(dict.get, outer, described).update({field: value})
    )
    with pytest.raises(ValueError, match="metadata cannot be read"):
        transfer(path, run("torch", TORCH))
    with pytest.raises(ValueError, match="metadata cannot be read"):
        migrations.interop_rules(path, "jax")


def test_endless_nesting(path):
    rewrite(path, lambda _, metadata: metadata.update({"muon_twins.run": "[" * 10**5}))
    with pytest.raises(ValueError, match="metadata cannot be read"):
        transfer(path, run("torch", TORCH))


def test_a_name_with_very_many_numbers(path):
    write(path, run("jax", {"1." * 40 + "bias": (2,)}))
    with pytest.raises(ValueError, match="is in the file only"):
        transfer(path, run("torch", TORCH))


@pytest.mark.parametrize("tensor", ["adam_nu/up.bias", "normuon/up.kernel"])
def test_a_negative_second_moment(path, tensor):
    write(path, run("jax", JAX, normuon=True))
    rewrite(path, lambda tensors, _: tensors[tensor].put(3, -1e-9))
    with pytest.raises(ValueError, match="the {} of '{}' has negative".format(*tensor.split("/"))):
        transfer(path, run("torch", TORCH, normuon=True))


@pytest.mark.parametrize(
    "routing",
    [{"lr_scale": {"*": 0.5}}, {"weight_decay_scale": {"*": 2}}, {"no_decay": ["*"]}],
    ids=lambda routing: next(iter(routing)),
)
def test_the_factors_of_each_parameter_must_agree(path, routing):
    write(path, run("jax", JAX, routing=routing, weight_decay=0.1))
    assert transfer(path, run("torch", TORCH, routing=routing, weight_decay=0.2)).saved.step == 5
    with pytest.raises(ValueError, match=f"{next(iter(routing))}.* in the file, but 1.0 for 'up"):
        transfer(path, run("torch", TORCH, weight_decay=0.1))


def test_exemptions_may_differ_where_nothing_decays(path):
    write(path, run("jax", JAX, routing={"no_decay": ["*"]}))
    assert transfer(path, run("torch", TORCH, weight_decay=0.1)).saved.step == 5


def test_the_other_twin_is_told_the_rules_in_its_own_names(path):
    shapes = {"a.kernel": (4, 6), "b.kernel": (4, 6), "head.kernel": (4, 6)}
    write(path, run("jax", shapes, {"a.*": Matrix(split=(4, 2)), "b.*": "adamw", "head.*": "muon"}))
    shapes = {name.replace("kernel", "weight"): (6, 4) for name in shapes}
    with pytest.raises(ValueError, match="saved_rules") as raised:
        transfer(path, run("torch", shapes))
    rules = eval(str(raised.value).rpartition("rules=")[2], {"Matrix": Matrix})
    assert rules == {"a.weight": Matrix(split=(4, 2)), "b.weight": "adamw", "head.weight": Matrix()}
    loaded = transfer(path, run("torch", shapes, rules)).read("head.weight", "momentum")
    np.testing.assert_array_equal(loaded, values("head.kernel", (4, 6)).T)


def test_saved_rules_do_not_freeze_what_only_had_no_gradients(path):
    write(path, run("jax", JAX, {"*": "frozen"}))
    edit(path, lambda described: described["parameters"]["up.bias"].update(idle=True))
    assert migrations.interop_rules(path, "jax") == {"up.kernel": "frozen"}


def test_a_reader_passes_over_fields_that_it_does_not_know(path):
    def annotate(_, metadata):
        described = json.loads(metadata["muon_twins.run"]) | {"note": "hello"}
        metadata.update({"muon_twins.run": json.dumps(described), "other": "x"})

    rewrite(path, annotate)
    assert transfer(path, run("torch", TORCH)).saved.step == 5


@pytest.mark.parametrize(
    "option",
    [
        {"momentum": 0.9},
        {"nesterov": False},
        {"scaling": "none"},
        {"ns_coefficients": "you"},
        {"preconditioning": "aol"},
        {"normuon": True},
        {"adam_b1": 0.8},
        {"adam_b2": 0.999},
        {"adam_eps": 1e-6},
        {"cautious_weight_decay": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_must_agree(path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is .* in the file, but .* for 'up"):
        transfer(path, run("torch", TORCH, **option))


def test_options_that_may_differ(path):
    options = {"ns_method": "gram", "ns_dtype": "float16", "momentum_dtype": "bfloat16"}
    options |= {"weight_decay": 0.3, "master_weights": True, "momentum": np.float32(0.95)}
    options |= {"ns_coefficients": (3.4445, -4.775, 2.0315), "normuon_b2": 0.5}
    loaded = transfer(path, run("torch", TORCH, dtype="float16", **options))
    np.testing.assert_array_equal(loaded.read("up.bias", "master"), values("up.bias", (6,)))


def test_master_weights_are_not_dropped_silently(path):
    write(path, run("jax", JAX, dtype="float16", master_weights=True))
    with pytest.raises(ValueError, match=r"'up\.bias' would lose its master weights"):
        transfer(path, run("torch", TORCH, dtype="float16"))


def test_one_error_lists_everything(path):
    write(path, run("jax", JAX | {"gone.kernel": (2, 3), "b.kernel": (2, 3), "c.bias": (3,)}))
    shapes = {"up.weight": (4, 6), "up.bias": (6,), "new.weight": (3, 2), "b.weight": (3, 2)}
    with pytest.raises(ValueError) as raised:
        transfer(path, run("torch", shapes, {"b.*": "adamw"}, adam_b1=0.5), {"typo": "x"})
    for words in (
        "names has 'typo', which matches no JAX name",
        "'gone.kernel' of shape (2, 3) is in the file only (unpaired in the model: 'new.weight')",
        "'c.bias' of shape (3,) is in the file only\n",
        "'new.weight' of shape (3, 2) is in the model only",
        "'up.kernel' of shape (4, 6) in the file does not fit 'up.weight' of shape (4, 6)",
        "'b.kernel' has the rule 'muon', but 'b.weight' has 'adamw'",
        "adam_b1 is 0.9 in the file, but 0.5",
    ):
        assert words in str(raised.value)


@pytest.mark.parametrize(
    ("in_jax", "in_torch", "names"),
    [
        ("layers_0.mlp.kernel", "layers.0.mlp.weight", None),
        ("blocks.layers.3.kernel", "blocks.3.weight", None),
        ("conv_1.kernel", "conv1.weight", None),
        ("attn.output_proj.kernel", "attn.o_proj.weight", None),
        ("Block_12.Dense_0.kernel", "h.12.fc.weight", {"Block_*.Dense_0": "h.*.fc"}),
        ("a.b.kernel", "model.a.b.weight", {"*": "model.*"}),
        ("model.a.kernel", "a.weight", {"model": ""}),
        ("a.kernel", "b.weight", {"a.kernel": "b.weight", "a": "c"}),
    ],
)
def test_spellings_that_pair_up_in_both_directions(path, in_jax, in_torch, names):
    runs = [run("jax", {in_jax: (4, 4)}), run("torch", {in_torch: (4, 4)})]
    for saved, model in (runs, runs[::-1]):
        write(path, saved)
        loaded = transfer(path, model, names).read(model.records[0].name, "weight")
        np.testing.assert_array_equal(loaded, values(saved.records[0].name, (4, 4)).T)


def test_scanned_layers_pair_up_under_looser_spellings(path):
    shapes = {"layers.query.kernel": (2, 2, 2), "layers.norm.scale": (2, 2), "norm.scale": (2,)}
    write(path, run("jax", shapes, {"*.kernel": Matrix(0, 2)}))
    layers = {f"layers.{i}.q_proj.weight": (2, 2) for i in range(2)}
    layers |= {f"layers.{i}.norm.weight": (2,) for i in range(2)}
    loaded = transfer(path, run("torch", layers | {"norm.weight": (2,)}))
    kernel, scale = (values(name, shapes[name])[:, 1] for name in list(shapes)[:2])
    np.testing.assert_array_equal(loaded.read("layers.1.q_proj.weight", "weight"), kernel.T)
    np.testing.assert_array_equal(loaded.read("layers.1.norm.weight", "weight"), scale)


def test_a_pattern_matches_whole_words():
    name_map = NameMap.of({"Dense_1": "a", "b": "Dense_1"})
    names = ["Dense_1.kernel", "Dense_10.kernel", "b.kernel"]
    assert [name_map.rename(n).name for n in names] == ["a.kernel", names[1], names[0]]


@pytest.mark.parametrize(
    "names", [["a"], {1: "a"}, {"a": 1}, {"a": "b.*"}, {"a": ("b", (0, 0))}, {(): "a"}]
)
def test_a_malformed_map(path, names):
    with pytest.raises(ValueError, match=r"names.* is not valid"):
        write(path, run("jax", JAX), names)


@pytest.mark.parametrize(
    ("in_jax", "in_torch", "message"),
    [
        ({"a.scale": (3,), "a.embedding": (3,)}, {"a.weight": (3,)}, "ambiguous whether 'a.w"),
        ({"a.b.bias": (2, 3)}, {"a.0.b.bias": (3,), "a.b.1.bias": (3,)}, "ambiguous whether"),
        ({"a.bias": (2, 2)}, {"a.0.bias": (2,), "a.1.bias": (2,)}, "ambiguous which axis"),
        ({"a.bias": (3, 4)}, {"a.0.bias": (4,), "a.1.bias": (4,)}, "no stack of the 2 layers"),
        ({"a.bias": (3, 4)}, {"a.0.bias": (4,), "a.2.bias": (4,)}, "numbered from 0"),
        ({"a.bias": (2, 3)}, {"a.bias": (3, 2)}, "does not fit 'a.bias'"),
        ({"query.bias": (2,), "key.bias": (2,)}, {"in_proj_bias": (6,)}, "'value.bias'"),
    ],
)
def test_pairings_that_are_refused(path, in_jax, in_torch, message):
    write(path, run("jax", in_jax, {"*": "frozen"}))
    with pytest.raises(ValueError, match=message):
        transfer(path, run("torch", in_torch, {"*": "frozen"}))


def test_a_tied_weight_cannot_take_two(path):
    write(path, run("jax", {"embed.embedding": (5, 3), "head.kernel": (3, 5)}))
    tied = run("torch", {"embed.weight": (5, 3)}, aliases={"embed.weight": ("head.weight",)})
    with pytest.raises(ValueError, match=r"ambiguous whether 'embed\.weight' in the model"):
        transfer(path, tied)


def test_a_stack_must_be_a_batch_of_matrices(path):
    write(path, run("jax", {"h.kernel": (2, 4, 4)}, {"*": Matrix(1, (0, 2))}))
    with pytest.raises(ValueError, match=r"matrices 1 of 8 x 4.* 1 of 4 x 4"):
        transfer(path, run("torch", {f"h.{i}.weight": (4, 4) for i in range(2)}))


def test_within_one_framework_a_changed_rule_transposes_nothing(path):
    write(path, run("jax", {"a.kernel": (4, 4)}))
    with pytest.raises(ValueError, match="Give both the same matrices"):
        transfer(path, run("jax", {"a.kernel": (4, 4)}, {"*": Matrix(1, 0)}))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path):
    before, calls = path.read_bytes(), iter([1, 2, 0])
    with pytest.raises(ZeroDivisionError):
        write(path, run("torch", TORCH), spy=lambda: 1 / next(calls))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_writer_that_cannot_write_still_joins_every_gather(tmp_path):
    calls = []
    failure = write(tmp_path / "no" / "run", run("jax", JAX), spy=lambda: calls.append(1))
    assert isinstance(failure, FileNotFoundError)
    assert len(calls) == 5


def test_a_killed_save_leaves_the_old_file_whole(path):
    before = path.read_bytes()
    script = (
        f"from {__name__} import *\n"
        "calls = iter(range(5))\n"
        "spy = lambda: next(calls) == 3 and signal.raise_signal(signal.SIGKILL)\n"
        "write(sys.argv[1], run('torch', TORCH), spy=spy)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
