"""What surrounds `muon` gives the right update or one of our errors: chains, partitions, vmap."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import muon_jax
from muon_jax import Attention, QKClip
from muon_parity.oracle import Oracle
from tests.jax_twin.support import KERNEL, OPTIONS, assert_close, make_mesh

CLIP = QKClip({"attn": Attention(2, query="q", key="k")})
MAXIMA = {"attn": np.float32([400, 1])}
HALVED = np.broadcast_to(np.repeat([-0.5, 0.0], 2), (4, 4))
each_option = pytest.mark.parametrize("option", ["master_weights", "qk_clip"])


def model(dtype=np.float32):
    layer = {"kernel": np.ones((4, 4), dtype)}
    return {"attn": {"q": layer, "k": layer}, "mlp": layer}


def labels(attn, mlp):
    return {"attn": attn, "mlp": mlp}


def muon(rate=0.0, **options):
    return muon_jax.muon(rate, ns_steps=1, **options)


def stepper(tx, **inputs):
    return lambda params: tx.update(params, tx.init(params), params, **inputs)[0]


def step_with(option, around):
    if option == "qk_clip":
        return stepper(around(muon(qk_clip=CLIP)), max_logits=MAXIMA), model()
    return stepper(around(muon(0.5, master_weights=True))), model(jnp.bfloat16)


QUARTER = optax.scale(0.25)
CHANGING = {
    "scale": lambda tx: optax.chain(tx, QUARTER),
    "schedule": lambda tx: optax.chain(optax.identity(), tx, optax.scale_by_schedule(lambda n: n)),
    "clipping": lambda tx: optax.chain(tx, optax.clip_by_global_norm(1.0)),
    "decay": lambda tx: optax.chain(tx, optax.zero_nans(), optax.add_decayed_weights(0.1)),
    "ema": lambda tx: optax.chain(tx, optax.ema(0.9)),
    "named": lambda tx: optax.named_chain(("muon", tx), ("scale", QUARTER)),
    "nested": lambda tx: optax.chain(optax.chain(tx, optax.identity()), QUARTER),
    "wrapped": lambda tx: optax.chain(optax.apply_if_finite(tx, 3), QUARTER),
    "in a branch": lambda tx: optax.chain(tx, optax.apply_if_finite(QUARTER, 3)),
    "partition": lambda tx: optax.chain(
        optax.partition({"a": tx, "b": optax.sgd(0.1)}, labels("a", "b")), QUARTER
    ),
    "injected": lambda tx: optax.inject_hyperparams(lambda s: optax.chain(tx, optax.scale(s)))(0.5),
}
HARMLESS = {
    "before": lambda tx: optax.chain(QUARTER, tx),
    "passing on": lambda tx: optax.chain(tx, optax.identity(), optax.zero_nans(), optax.scale(1.0)),
    "freezing": lambda tx: optax.chain(tx, optax.freeze(labels(False, True))),
    "a second muon": lambda tx: optax.chain(
        optax.masked(tx, labels(True, False)),
        optax.masked(muon(master_weights=True), labels(False, True)),
    ),
    "scaling others": lambda tx: optax.chain(
        optax.masked(tx, labels(True, False)), optax.masked(QUARTER, labels(False, True))
    ),
}


@each_option
@pytest.mark.parametrize("chain", CHANGING)
def test_a_chain_that_changes_the_update_is_refused(chain, option):
    with pytest.raises(ValueError, match=rf"'attn\.k\.kernel', and {option} needs.*Put muon last"):
        jax.eval_shape(*step_with(option, CHANGING[chain]))


def test_it_is_refused_outside_jit_too():
    step, params = step_with("master_weights", CHANGING["scale"])
    with pytest.raises(ValueError, match="Put muon last"):
        step(params)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chain", HARMLESS)
def test_a_chain_that_leaves_the_update_alone_still_clips(chain):
    jax.eval_shape(*step_with("master_weights", HARMLESS[chain]))
    step, params = step_with("qk_clip", HARMLESS[chain])
    np.testing.assert_array_equal(jax.jit(step)(params)["attn"]["q"]["kernel"], HALVED)


def test_float32_weights_have_no_master_so_their_update_may_be_scaled():
    params = {"kernel": np.random.default_rng(0).standard_normal((4, 6), np.float32)}
    tx = optax.chain(muon(0.1, master_weights=True), QUARTER)
    expected = Oracle(params, {"kernel": KERNEL}, 0.025, ns_steps=1).step(params)
    assert_close(jax.jit(stepper(tx))(params), expected)


def test_a_follower_that_cannot_be_traced_gets_a_warning():
    on_host = optax.stateless(lambda updates, _: jax.tree.map(np.asarray, updates))
    step, params = step_with("qk_clip", lambda tx: optax.chain(tx, on_host))
    with pytest.warns(UserWarning, match="cannot be traced"):
        np.testing.assert_array_equal(step(params)["attn"]["q"]["kernel"], HALVED)


@pytest.mark.parametrize("maxima", [MAXIMA, [MAXIMA, MAXIMA]], ids=["dict", "list"])
@pytest.mark.parametrize(
    "around",
    [
        lambda tx: tx,
        lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
        lambda tx: optax.partition({"a": tx, "b": optax.sgd(0.1)}, labels("a", "b")),
    ],
    ids=["alone", "chain", "partition"],
)
def test_maxima_that_nothing_can_use_are_refused(around, maxima):
    with pytest.raises(ValueError, match="got max_logits, but qk_clip is None"):
        jax.eval_shape(stepper(around(muon()), max_logits=maxima), model())


@pytest.mark.filterwarnings("error")
def test_maxima_for_another_muon_pass():
    ours, other = muon(qk_clip=CLIP), muon()
    for tx in (
        optax.partition({"a": ours, "b": other}, labels("a", "b")),
        optax.chain(
            optax.masked(ours, labels(True, False)), optax.masked(other, labels(False, True))
        ),
    ):
        updates = jax.jit(stepper(tx, max_logits=MAXIMA))(model())
        np.testing.assert_array_equal(updates["attn"]["k"]["kernel"], HALVED)
    for nothing in (None, {}):
        jax.eval_shape(stepper(other, max_logits=nothing), model())


def test_maxima_that_something_else_may_use_get_a_warning():
    reader = optax.GradientTransformationExtraArgs(lambda _: (), lambda u, s, p, max_logits: (u, s))
    with pytest.warns(UserWarning, match="this one clips nothing"):
        jax.eval_shape(stepper(optax.chain(muon(), reader), max_logits=MAXIMA), model())
    with pytest.warns(UserWarning, match="this one clips nothing"):
        jax.eval_shape(stepper(muon(), max_logits=MAXIMA), {"mlp": model()["mlp"]})


def attend(mask):
    return muon_jax.max_attention_logits(*jnp.ones((2, 1, 2, 3, 4)), mask=mask)


def clipped(maxima):
    return stepper(muon(qk_clip=CLIP), max_logits={"attn": maxima})(model())


BAD_UNDER_VMAP = {
    "ns_coefficients shapes": lambda x: muon(ns_coefficients=(x, -4.0, 2.0)),
    r"lr_scale\['\*'\]=.*a finite number": lambda x: muon(lr_scale={"*": x * 1j}),
    r"weight_decay_scale\['\*'\]=": lambda x: muon(weight_decay_scale={"*": x > 0}),
    "learning_rate=.*a real number": lambda x: muon(x * 1j),
    "momentum=.*a real number": lambda x: muon(momentum=x * 1j),
    "schedule.*one real number": lambda x: stepper(muon(lambda _: x * jnp.ones(4)))(model()),
    "schedule.*returned None": lambda x: stepper(muon(lambda _: None))(model()),
    r"max_logits\['attn'\] has shape \(3,\)": lambda x: clipped([x, x, x]),
    r"mask has shape \(5, 5\)": lambda x: attend(jnp.ones((5, 5)) > x),
    "x=.*one array": lambda x: muon_jax.orthogonalize({"kernel": x}),
}


@pytest.mark.parametrize("message", BAD_UNDER_VMAP)
def test_bad_input_under_jit_and_vmap_gets_our_error(message):
    with pytest.raises(ValueError, match=message):
        jax.jit(jax.vmap(BAD_UNDER_VMAP[message]))(np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("kind", "sizes", "spec"),
    [
        (AxisType.Explicit, {"members": 2}, P("members")),
        (AxisType.Explicit, {"members": 2, "x": 1}, P("members", "x")),
        (AxisType.Auto, {"members": 2, "x": 2}, P("members", "x")),
    ],
)
def test_vmap_over_members_that_lie_on_different_devices(kind, sizes, spec):
    stack = np.random.default_rng(0).standard_normal((4, 8, 6), np.float32)
    params = {"kernel": jax.device_put(stack, jax.NamedSharding(make_mesh(kind, **sizes), spec))}
    tx = muon_jax.muon(**OPTIONS, normuon=True)
    updates = np.asarray(jax.jit(jax.vmap(stepper(tx)))(params)["kernel"])
    for update, member in zip(updates, stack, strict=True):
        oracle = Oracle({"kernel": member}, {"kernel": KERNEL}, **OPTIONS, normuon=True)
        assert_close({"kernel": update}, oracle.step({"kernel": member}))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_vmap_over_one_explicit_axis_of_several_is_refused(kind):
    mesh = make_mesh((AxisType.Explicit, kind), members=2, x=2)
    stack = jax.device_put(np.ones((2, 4, 4), np.float32), jax.NamedSharding(mesh, P("members")))
    with pytest.raises(ValueError, match=r"along the Explicit mesh axes \['members'\].*Auto"):
        jax.jit(jax.vmap(stepper(muon())))({"kernel": stack})
