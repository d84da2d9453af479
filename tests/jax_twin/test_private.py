"""What we read of Optax's chains: that it is still there, and what happens once it is not."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import muon_jax
from muon_jax import private
from muon_parity.oracle import Oracle
from tests.jax_twin.support import KERNEL, OPTIONS, assert_close

PARAMS = {"kernel": np.random.default_rng(0).standard_normal((4, 6)).astype(jnp.bfloat16)}
LOCALS = {
    "chain": ["update_fns", "state", "new_state", "updates", "params", "extra_args"],
    "named_chain": ["transforms", "state", "new_state", "updates", "params", "extra_args"],
}


def chained(function, *members):
    is_named = function.__name__ == "named_chain"
    return function(*(zip("abc", members, strict=False) if is_named else members))


def later_optax(name, renamed, monkeypatch):
    """Returns one of Optax's two functions with a local renamed, as if it were installed."""
    function = getattr(optax, name)
    scope = dict(function.__globals__)
    words = inspect.getsource(function)
    exec(re.sub(rf"\b{renamed}\b", "renamed", words), scope)
    code = chained(scope[name], optax.identity()).update.__code__
    monkeypatch.setattr(private, f"_{name.upper()}", code)
    return scope[name]


@pytest.mark.parametrize("name", LOCALS)
def test_the_installed_optax_has_chains_that_we_can_read(name):
    """If this fails, `muon` no longer checks what follows it. Update muon_jax/private.py."""
    seen, last = [], optax.scale_by_schedule(lambda step: 1.0)

    def look(updates, state, params, **_):
        seen.extend(private.running_chains())
        return updates, state

    member = optax.GradientTransformationExtraArgs(lambda _: (), look)
    tx = chained(getattr(optax, name), optax.scale(2.0), member, last)
    tx.update(np.float32(1.5), tx.init(0.5), 0.5, extra=7)
    (chain,) = seen
    assert chain is not None
    assert (chain.updates, chain.params, chain.inputs) == (3.0, 0.5, {"extra": 7})
    assert [*map(private.takes_inputs, chain.before)] == [False]
    assert [state for _, state in chain.after] == [last.init(0.5)]
    assert private.takes_inputs(look)


@pytest.mark.parametrize(("name", "renamed"), [(k, x) for k, xs in LOCALS.items() for x in xs])
def test_a_renamed_local_skips_the_check(name, renamed, monkeypatch):
    muon = muon_jax.muon(0.1, master_weights=True, ns_steps=1)
    tx = chained(later_optax(name, renamed, monkeypatch), muon, optax.zero_nans())
    with pytest.warns(UserWarning, match="master_weights needs .* cannot check"):
        jax.eval_shape(tx.update, PARAMS, tx.init(PARAMS), PARAMS)


def test_the_update_is_right_without_the_check(monkeypatch):
    params = {"kernel": PARAMS["kernel"].astype(np.float32)}
    tx = later_optax("chain", "new_state", monkeypatch)(muon_jax.muon(**OPTIONS))
    with pytest.warns(UserWarning, match="this one clips nothing"):
        updates, _ = jax.jit(tx.update)(params, tx.init(params), params, max_logits={"": 1.0})
    assert_close(updates, Oracle(params, {"kernel": KERNEL}, **OPTIONS).step(params))
