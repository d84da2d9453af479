"""`Model.fit` with our optimizer follows the oracle: on a mesh, and across a saved model."""

import os

import numpy as np
import pytest

from muon_parity.oracle import Oracle, Rule, relative_error
from tests.trainers import stored

pytestmark = pytest.mark.trainers

LIMIT = 1e-5
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(11, size=(24, 5), dtype=np.int32)
TARGETS = RANDOM.standard_normal((24, 5, 11), np.float32)
OPTIONS = {"weight_decay": 0.1, "adam_weight_decay": 0.05, "adam_eps": 1e-4}
RULES = {
    "embed/embeddings": Rule("adamw"),
    "up/kernel": Rule(inputs=0, outputs=1, split=2),
    "up/bias": Rule("adamw", decay=False),
    "down/kernel": Rule(inputs=0, outputs=1),
    "head/kernel": Rule("adamw"),
}
# Only its width gives this head away. The second release ignored that if there was any rule.
NARROW_HEAD = {"head": "last", "vocabulary": 13}
STORED = {"no_rules": None, "unrelated_rule": {"up/bias": "adamw"}}


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this when it is imported.
    import keras

    yield keras
    keras.distribution.set_distribution(None)


def muon(rate, **options):
    from muon_jax import Matrix
    from muon_jax.keras import Muon

    rules = {"up/kernel": Matrix(split=(9, 9))}
    return Muon(rate, rules=rules, **OPTIONS | options)


def network(keras, optimizer=None, dtype=None, head="head", vocabulary=11):
    layers, blank = keras.layers, {"kernel_initializer": "zeros", "dtype": dtype}
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(vocabulary, 12, "zeros", dtype=dtype, name="embed")(tokens)
    x = layers.Dense(18, activation="tanh", name="up", **blank)(x)
    x = layers.Dense(12, use_bias=False, name="down", **blank)(x)
    model = keras.Model(tokens, layers.Dense(11, use_bias=False, name=head, **blank)(x))
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.3, v.shape) for v in model.weights])
    if optimizer:
        model.compile(optimizer, "mse")
    return model


def weights(model):
    """Names the weights as `RULES` does, whatever the head is called."""
    values = (np.asarray(v.value, np.float64) for v in model.trainable_variables)
    return dict(zip(RULES, values, strict=True))


def gradients(params, rows):
    """Backpropagates through the network in NumPy."""
    tokens, targets = TOKENS[rows].ravel(), TARGETS[rows].reshape(-1, 11)
    table, up, bias, down, head = (params[name] for name in RULES)
    hidden = np.tanh(table[tokens] @ up + bias)
    at_head = 2 * (hidden @ down @ head - targets) / targets.size
    at_up = at_head @ head.T @ down.T * (1 - hidden**2)
    grads = (
        np.eye(len(table))[tokens].T @ at_up @ up.T,
        table[tokens].T @ at_up,
        at_up.sum(0),
        hidden.T @ at_head @ head.T,
        (hidden @ down).T @ at_head,
    )
    return dict(zip(RULES, grads, strict=True))


def fit(model, rows, batch_size=6, **options):
    model.fit(TOKENS[rows], TARGETS[rows], batch_size, shuffle=False, verbose=0, **options)


def assert_follows_oracle(model, start, rates, clip=np.inf, rules=RULES, **options):
    oracle = Oracle(start, rules, lambda step: rates[step], **OPTIONS | options)
    for step in range(len(rates)):
        grads = gradients(oracle.params, slice(6 * step, 6 * step + 6))
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        oracle.step({name: g * min(1, clip / norm) for name, g in grads.items()})
    for name, weight in weights(model).items():
        assert relative_error(weight - start[name], oracle.params[name] - start[name]) < LIMIT, name


def shard(keras, data, model):
    import jax

    spread = keras.distribution
    mesh = spread.DeviceMesh((data, model), ("batch", "model"), jax.devices()[: data * model])
    layouts = spread.LayoutMap(mesh)
    layouts["up/kernel"], layouts["down/kernel"] = (None, "model"), ("model", None)
    spread.set_distribution(spread.ModelParallel(layout_map=layouts, batch_dim_name="batch"))


def test_fit_on_a_mesh_and_resume_on_another(keras, tmp_path):
    shard(keras, data=2, model=3)  # The shards cut through the two matrices of `up`.
    rate = keras.optimizers.schedules.PolynomialDecay(0.04, 4, 0.0)
    model = network(keras, muon(rate, normuon=True, global_clipnorm=0.1, ns_dtype=np.float32))
    start = weights(model)
    fit(model, slice(12))
    (momentum,) = (v for v in model.optimizer.variables if v.name == "up_kernel_momentum")
    assert momentum.value.sharding.shard_shape((12, 18)) == (12, 6)
    model.save(tmp_path / "model.keras")

    shard(keras, data=1, model=2)
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, slice(12, 24))
    assert_follows_oracle(model, start, [0.04, 0.03, 0.02, 0.01], clip=0.1, normuon=True)


def test_a_schedule_for_the_decay_goes_on_in_a_saved_model(keras, tmp_path):
    decay = keras.optimizers.schedules.PolynomialDecay(3.0, 3, 0.0)
    model = network(keras, muon(0.04, weight_decay=decay))
    start = weights(model)
    fit(model, slice(12))
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, slice(12, 24))
    assert_follows_oracle(model, start, [0.04] * 4, weight_decay=lambda step: 3.0 - step)


def test_a_saved_sequential_model_keeps_its_rules_and_state(keras, tmp_path):
    from muon_jax.keras import Muon

    layers = [keras.layers.Dense(4, kernel_initializer="ones", name=n) for n in ("a", "b", "head")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(Muon(0.1, rules={"*b/kernel": "adamw"}, ns_steps=1), "mse")
    model.train_on_batch(np.eye(4), np.eye(4))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for ours, saved in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), saved.numpy())
    assert sum(v.name.endswith("momentum") for v in loaded.optimizer.variables) == 1


def test_accumulation_and_a_callback_that_sets_the_rate(keras):
    model = network(keras, muon(0.5, gradient_accumulation_steps=2))
    start = weights(model)
    for rows, rate in ((slice(12), 0.04), (slice(12, 24), 0.01)):
        setter = keras.callbacks.LearningRateScheduler(lambda *_, rate=rate: rate)
        fit(model, rows, batch_size=3, callbacks=[setter])
    assert_follows_oracle(model, start, [0.04, 0.04, 0.01, 0.01])


def test_loss_scaling(keras):
    model = network(keras, keras.optimizers.LossScaleOptimizer(muon(0.02)))
    start = weights(model)
    fit(model, slice(12))
    assert_follows_oracle(model, start, [0.02, 0.02])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_master_weights_and_variables_without_a_gradient(keras):
    model, optimizer = network(keras, dtype="bfloat16"), muon(1e-3, master_weights=True)
    start, variables = weights(model), model.trainable_variables
    grad = keras.ops.cast(RANDOM.standard_normal((18, 12)), "bfloat16")
    optimizer.apply([grad if v.path == "down/kernel" else None for v in variables], variables)

    name = "down/kernel"
    oracle = Oracle({name: start[name]}, {name: RULES[name]}, 1e-3, **OPTIONS)
    oracle.step({name: grad})
    (master,) = (v for v in optimizer.variables if v.name == "down_kernel_master")
    assert relative_error(master.value, oracle.params[name]) < 1e-7
    assert [n for n, x in weights(model).items() if (x != start[n]).any()] == [name]


def test_bfloat16_gains_learn(keras):
    from muon_jax.keras import Muon

    norm = keras.layers.LayerNormalization(center=False, dtype="bfloat16")
    model = keras.Sequential([keras.Input((8192,)), norm])
    (gain,), optimizer = model.trainable_variables, Muon(2e-5)
    with pytest.warns(UserWarning, match="no matrix"):
        optimizer.build([gain])
    for _ in range(50):
        optimizer.apply([keras.ops.ones_like(gain.value)], [gain])
    assert 1 - np.asarray(gain.value, float).mean() == pytest.approx(50 * 2e-5, rel=0.1)


def test_a_saved_state_with_other_rules_is_not_dropped(keras, tmp_path):
    from muon_jax.keras import Muon

    rules, path = {"head/kernel": "muon"}, tmp_path / "model.keras"
    model = network(keras, Muon(0.1, rules=rules))
    fit(model, slice(6))
    model.save(path)

    def resume(**options):
        loaded = keras.saving.load_model(path, compile=False)
        loaded.compile(Muon(0.1, **options), "mse")
        loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(path)
        return loaded.optimizer.variables

    with pytest.raises(ValueError, match="other rules or options"):
        resume()
    for ours, saved in zip(resume(rules=rules), model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours.value, saved.value)


def assert_resumes(keras, model, head):
    fit(model, slice(6 * stored.STEPS, 24))
    rules = RULES | {"up/kernel": Rule(inputs=0, outputs=1), "head/kernel": head}
    start = weights(network(keras, **NARROW_HEAD))
    assert_follows_oracle(model, start, [0.02] * 4, rules=rules)


def test_a_stored_model_resumes(keras):
    from muon_jax.keras import Muon

    model = keras.saving.load_model(stored.FOLDER / "no_rules.keras")
    assert isinstance(model.optimizer, Muon)
    assert_resumes(keras, model, head=Rule("adamw"))


def test_a_stored_model_with_its_head_under_muon_resumes_as_the_error_says(keras):
    from muon_jax.keras import Muon

    path = stored.FOLDER / "unrelated_rule.keras"
    with pytest.raises(ValueError, match=r"other rules or options.*compile=False"):
        keras.saving.load_model(path)

    model = keras.saving.load_model(path, compile=False)
    rules = STORED["unrelated_rule"] | {"last/kernel": "muon"}
    model.compile(Muon(0.02, rules=rules, **OPTIONS), "mse")
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    assert_resumes(keras, model, head=Rule(inputs=0, outputs=1))


@pytest.mark.parametrize("is_older", [True, False])
def test_a_config_keeps_the_matrices_of_a_fused_kernel(keras, is_older):
    from muon_jax.keras import Muon

    config = Muon(0.1, rules={"*/bias": "adamw"}).get_config()
    if is_older:  # A rule then kept the defaults from splitting it.
        del config["format_version"]
    layers = [keras.layers.Dense(n, name=x) for n, x in ((12, "gate_up_proj"), (3, "head"))]
    variables = keras.Sequential([keras.Input((4,)), *layers]).trainable_variables
    kernel, grad = variables[0], RANDOM.standard_normal((4, 12), np.float32)
    rule = Rule(inputs=0, outputs=1, split=1 if is_older else 2)
    expected = Oracle({"w": kernel.numpy()}, {"w": rule}, 0.1).step({"w": grad})["w"]
    for _ in range(2):  # It stays so when it is saved again.
        optimizer, before = Muon.from_config(config), kernel.numpy()
        optimizer.apply([grad, *(np.ones(x.shape, np.float32) for x in variables[1:])], variables)
        assert relative_error(kernel.numpy() - before, expected) < 2e-5
        config = optimizer.get_config()


def test_a_config_with_float16_momentum_opens(keras):
    from muon_jax.keras import Muon

    optimizer = Muon.from_config(Muon(0.1).get_config() | {"momentum_dtype": "float16"})
    optimizer.build(network(keras).trainable_variables)
    assert {v.dtype for v in optimizer.variables if v.name.endswith("momentum")} == {"float32"}


def test_what_it_cannot_do_is_refused(keras, monkeypatch):
    from muon_jax import Attention, QKClip

    with pytest.raises(TypeError, match="global_clipnorm"):
        muon(0.1, global_clip_norm=1.0)
    with pytest.raises(ValueError, match="qk_clip needs max_logits"):
        muon(0.1, qk_clip=QKClip({"attn": Attention(2, qkv="qkv")}))
    with pytest.raises(ValueError, match="no_decay"):
        muon(0.1).exclude_from_weight_decay(var_names=["bias"])
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        muon(0.1)
