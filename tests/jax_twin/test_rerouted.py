"""A stored run that was routed otherwise goes on under `saved_rules`, and raises without them."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState

import muon_jax
import muon_jax.interop
from muon_jax import Matrix, saved_rules
from tests.release import problem
from tests.release.in_jax import MODELS, Rerouted

pytestmark = pytest.mark.stored
DATA = problem.RELEASES[0].parent
FILES = {"orbax": "orbax", "flax": "flax.msgpack", "interop": "run.safetensors"}
# These did not split the gate and up, which only an interop file shows.
UNSPLIT = [
    DATA / routing / model
    for routing in ("release_1/rerouted", "release_2/ruled")
    for model in ("jax", "jax_placed")
]
# These gave a parameter another rule.
MOVED = [DATA / "release_1/rerouted/jax", DATA / "release_2/ruled/jax_mlp"]
MOVED += problem.rerouted_folders(["jax_placed"])


def pickled(folder):
    return pickle.loads((folder / "state.pickle").read_bytes())


@pytest.mark.parametrize("folder", problem.rerouted_folders(MODELS), ids=problem.short)
@pytest.mark.parametrize("source", [*FILES, "pickle"])
def test_a_stored_run_goes_on_under_its_saved_rules(source, folder):
    own = {"*gate_up*": Matrix()} if folder in UNSPLIT and source != "interop" else None
    checkpoint = pickled(folder)[1] if source == "pickle" else folder / FILES[source]
    run = Rerouted(folder.name, rules=saved_rules(checkpoint, own))
    if source == "pickle":
        run.restore(checkpoint)
    else:
        getattr(run, f"from_{source}")(folder)
    assert run.steps_taken() == {len(problem.BEFORE)}
    problem.assert_moved_as_recorded(run.advance(), folder / "next.npz")


@pytest.mark.parametrize("model", ["jax", "jax_mlp"])
@pytest.mark.parametrize("source", [*FILES, "pickle"])
def test_the_second_releases_defaults_need_no_rules(source, model):
    folder = DATA / "release_2/rerouted" / model
    problem.assert_resumes(lambda: Rerouted(model), source, folder)


def test_a_pickled_transformation_keeps_a_fused_matrix_whole():
    problem.assert_resumes(lambda: Rerouted("jax"), "pickle", DATA / "release_2/ruled/jax")


@pytest.mark.parametrize("folder", MOVED, ids=problem.short)
def test_a_state_of_other_rules_is_refused_by_the_step(folder):
    run = Rerouted(folder.name)
    run.from_pickle(folder)
    with pytest.raises(ValueError, match="saved_rules"):
        run.advance()


@pytest.mark.parametrize("folder", MOVED, ids=problem.short)
def test_what_orbax_has_dropped_is_neither_stepped_nor_taken_for_frozen(folder):
    run = Rerouted(folder.name)
    run.from_orbax(folder)
    with pytest.raises(ValueError, match="saved_rules"):
        run.advance()
    with pytest.raises(ValueError, match="path of the checkpoint"):
        saved_rules(run.state)


@pytest.mark.parametrize("folder", MOVED, ids=problem.short)
def test_flax_does_not_restore_a_state_of_other_rules(folder):
    with pytest.raises((ValueError, AttributeError)):  # In Flax, which never calls us.
        Rerouted(folder.name).from_flax(folder)


@pytest.mark.parametrize("folder", sorted({*MOVED, *UNSPLIT}), ids=problem.short)
def test_an_interop_file_of_other_rules_is_refused_with_the_right_ones(folder):
    with pytest.raises(ValueError, match=r"Nothing was loaded.*saved_rules") as raised:
        Rerouted(folder.name).from_interop(folder)
    rules = eval(str(raised.value).rpartition("rules=")[2], {"Matrix": Matrix})
    problem.assert_resumes(lambda: Rerouted(folder.name, rules=rules), "interop", folder)


RULES = {"a[[]0].kernel": "adamw", "b.kernel": "frozen", "head.kernel": "muon"}
EXPECTED = RULES | {"head.bias": "adamw", "layers.0.kernel": "muon"}


def train_state(boxed=False, **options):
    x = jnp.ones((4, 8))
    x = linen.Partitioned(x, (None, None)) if boxed else x
    params = {"a[0]": {"kernel": x}, "b": {"kernel": x}, "layers": [{"kernel": x}]}
    params = {"params": params | {"head": {"kernel": x, "bias": jnp.ones(8)}}}
    tx = optax.chain(optax.clip(1.0), muon_jax.muon(0.1, rules=RULES, **options))
    return TrainState.create(apply_fn=None, params=params, tx=optax.MultiSteps(tx, 2))


@pytest.mark.parametrize("options", [{}, {"momentum_dtype": "int8"}, {"boxed": True}], ids=str)
def test_every_form_of_a_state_shows_its_rules(options, tmp_path):
    state = train_state(**options)
    data = flax.serialization.to_bytes(state)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(7, args=ocp.args.StandardSave(state))
    with ocp.StandardCheckpointer() as checkpointer:
        raw = checkpointer.restore(tmp_path / "7" / "default")
    as_dicts = flax.serialization.msgpack_restore(data)
    for form in state, [jax.device_get(state.opt_state)], data, as_dicts, raw, f"{tmp_path}/7":
        assert saved_rules(form) == EXPECTED


def test_an_nnx_optimizer_shows_its_rules(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 8, use_bias=False, rngs=rngs))
    tx = muon_jax.muon(0.1, rules={"layers.0.kernel": "adamw"})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    expected = {"layers.0.bias": "adamw", "layers.0.kernel": "adamw", "layers.1.kernel": "muon"}
    for form in optimizer.opt_state, nnx.state(optimizer), nnx.to_pure_dict(nnx.state(optimizer)):
        assert saved_rules(form) == expected


def test_the_muons_of_a_partition_add_up():
    params = {"a": jnp.ones((4, 8)), "b": jnp.ones((4, 8)), "c": jnp.ones(3), "none": None}
    halves = {"x": muon_jax.muon(0.1), "y": muon_jax.muon(0.2)}
    state = optax.partition(halves, {"a": "x", "b": "y", "c": "x", "none": None}).init(params)
    assert saved_rules(state) == {"a": "muon", "b": "muon", "c": "adamw"}


def test_a_split_of_the_runs_own_rules_stays():
    params, own = {"qkv": {"kernel": jnp.ones((4, 12))}}, {"q*": Matrix(split=3), "*": "auto"}
    rules = saved_rules(muon_jax.muon(0.1, rules=own).init(params), own)
    assert muon_jax.explain(params, rules).routes["qkv.kernel"].matrices == ((3, 4, 4),)


def test_what_holds_no_single_state_is_refused(tmp_path):
    params = {"w": np.ones((4, 8), np.float32), "v": np.ones((4, 8), np.float32)}
    two = [muon_jax.muon(0.1, rules=rules).init(params) for rules in (None, {"w": "adamw"})]
    for checkpoint, words in (
        (params, "holds no state"),
        (two, "'w' has Muon in one and AdamW in another"),
        (tmp_path, "no Orbax checkpoint"),
        (MOVED[0] / "state.pickle", "If it is a pickle"),
        (DATA / "run_v2_torch.safetensors", "saved from torch"),
    ):
        with pytest.raises(ValueError, match=words):
            saved_rules(checkpoint)
    with pytest.raises(FileNotFoundError, match="absent"):
        saved_rules(tmp_path / "absent")
